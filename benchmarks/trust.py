"""Whether the farm's numbers can be believed on this machine: python benchmarks/trust.py [PART...]

The parts are agreement, overhead, intervals, defaults and memory. Run it on a machine that is otherwise idle.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.stats import t as student

import benchfarm
from benchfarm.models.onnx_schema import onnx_schema
from benchfarm.models.samples import ConvNet, as_onnx
from benchfarm_agent.worker.timing import Repeat, Timer

FARM = Path(sys.executable).with_name("farm")
NETS = {
    "20 µs": ConvNet(16, (8, 10)),
    "1 ms": ConvNet(112, (32, 64, 128, 256, 10)),
    "50 ms": ConvNet(448, (64, 128, 256, 256, 10)),
}
# What a user would write by hand. It shares no code with the farm.
BARE_LOOP = """
import statistics, sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
feed = {"image": numpy.random.rand(1, *session.get_inputs()[0].shape[1:]).astype("float32")}
times = []
for _ in range(int(sys.argv[2]) + int(sys.argv[3])):
    start = time.perf_counter_ns()
    session.run(["scores"], feed)
    times.append(time.perf_counter_ns() - start)
print(statistics.median(times[int(sys.argv[2]):]) / 1e6)
"""


def model(name):
    path = Path(f"{name.replace(' ', '').replace('µ', 'u')}.onnx")
    path.write_bytes(as_onnx(NETS[name]))
    return path


def submit(path, backends=None, **measure):
    return benchfarm.submit({"models": path, "backends": backends or {"threads": 1}, "measure": measure}).results


def in_turns(name, pairs):
    """The farm's and the bare loop's medians, each in fresh processes, with the same counts."""
    path, ours_ms, bare_ms = model(name), [], []
    runs = submit(path, trials=1)[0].latency_ms.runs
    warmup = max(6, runs // 3)

    def ours():
        ours_ms.append(submit(path, trials=1, check=False)[0].latency_ms.median)

    def bare():
        command = [sys.executable, "-c", BARE_LOOP, path, str(warmup), str(runs)]
        bare_ms.append(float(subprocess.check_output(command, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})))

    for pair in range(pairs):
        for turn in (ours, bare) if pair % 2 else (bare, ours):
            turn()
    return np.array(ours_ms), np.array(bare_ms)


def with_interval(values):
    half = student.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return f"{np.mean(values):+.2f} ± {half:.2f}"


def agreement():
    for name in ("1 ms", "50 ms"):
        ours_ms, bare_ms = in_turns(name, 20)
        difference = with_interval((ours_ms / bare_ms - 1) * 100)
        print(f"{name}: farm {np.median(ours_ms):.3f} ms, bare {np.median(bare_ms):.3f} ms, {difference} % a pair")


def overhead():
    ours_ms, bare_ms = in_turns("20 µs", 20)
    difference = with_interval((ours_ms - bare_ms) * 1000)
    print(f"20 µs: farm {np.median(ours_ms) * 1000:.1f} µs, bare {np.median(bare_ms) * 1000:.1f} µs, {difference} µs")
    runs, start_s = 1_000_000, time.perf_counter()
    samples_ns = Timer(int, memoryview(bytearray(8)).cast("q"), None).repeat(Repeat(runs, runs))
    whole_us = (time.perf_counter() - start_s) * 1e6 / runs
    print(f"an empty call: {np.median(samples_ns) / 1000:.2f} µs inside the clock, {whole_us:.2f} µs a run in all")


def trial_medians_ms(job):
    samples = json.loads(subprocess.check_output([FARM, "show", job, "--samples", "--format", "json"]))
    counted = [each for each in samples if each["counted"]]
    trials = {each["trial"] for each in counted}
    return [statistics.median(each["ms"] for each in counted if each["trial"] == trial) for trial in trials]


def intervals(repeats=50):
    for threads in (1, 2):
        twins = [{"label": label, "threads": threads} for label in "ab"]
        pairs = [submit(model("1 ms"), twins) for _ in range(repeats)]
        agreeing, widths, shares = 0, [], []
        for pair in pairs:
            halves = [(each.latency_ms.ci95[1] - each.latency_ms.ci95[0]) / 2 for each in pair]
            agreeing += abs(pair[0].latency_ms.median - pair[1].latency_ms.median) <= np.hypot(*halves)
            for result, half in zip(pair, halves, strict=True):
                medians = trial_medians_ms(result.job)
                widths.append(
                    half / (student.ppf(0.975, len(medians) - 1) * np.std(medians, ddof=1) / len(medians) ** 0.5)
                )
                shares.append(half / result.latency_ms.median)
        verdicts = dict(Counter(result.validity.verdict for pair in pairs for result in pair))
        print(
            f"{threads} threads: {agreeing} of {repeats} agree; ci95 is at most {max(widths):.2f} times Student's t,",
            f"typically ±{np.median(shares):.1%}; {verdicts}",
        )


def defaults(repeats=12):
    """The spread of a job's median from one submit to the next, against what the job costs."""
    path, settings = model("1 ms"), [(1, 0.6), (3, 0.05), (3, 0.2), (3, 1), (6, 0.2)]
    medians_ms, costs_s = {each: [] for each in settings}, {each: [] for each in settings}
    for _ in range(repeats):
        for trials, time_s in settings:
            start_s = time.perf_counter()
            (result,) = submit(path, {"threads": 2}, trials=trials, min_time_s=trials * time_s)
            costs_s[trials, time_s].append(time.perf_counter() - start_s)
            medians_ms[trials, time_s].append(result.latency_ms.median)
    for trials, time_s in settings:
        spread = np.std(medians_ms[trials, time_s], ddof=1) / np.mean(medians_ms[trials, time_s])
        print(f"{trials} trials of {time_s} s: spread {spread:.1%}, {np.median(costs_s[trials, time_s]):.1f} s a job")


def memory():
    side, onnx = 7241, onnx_schema()  # 200 MiB of float32.
    big = onnx.ModelProto(ir_version=8, opset_import=[{"version": 17}], graph={"name": "big"})
    weights = np.random.default_rng(0).random((side, side), np.float32)
    big.graph.initializer.add(name="w", data_type=1, dims=weights.shape, raw_data=weights.tobytes())
    big.graph.node.add(op_type="MatMul", input=["x", "w"], output=["y"])
    row = {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_value": 1}, {"dim_value": side}]}}}
    big.graph.input.add(name="x", type=row)
    big.graph.output.add(name="y", type=row)
    Path("big.onnx").write_bytes(big.SerializeToString())
    for name, path in (("200 MiB of weights", "big.onnx"), ("a tiny model", model("20 µs"))):
        sizes = submit(path, trials=1)[0].memory_mib
        print(f"{name}: peak_rss {sizes.peak_rss:.0f} MiB, {sizes.execute.rss:.0f} MiB while it runs")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, overhead, intervals, defaults, memory)}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(FARM_HOME=f"{folder}/home", ORT_DISABLE_TELEMETRY="1")
        subprocess.run([FARM, "up"], check=True)
        try:
            for name in sys.argv[1:] or parts:
                parts[name]()
        finally:
            subprocess.run([FARM, "down"], check=True)
