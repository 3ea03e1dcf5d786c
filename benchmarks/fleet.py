"""How the coordinator scales: fleet.py [simulated] [real] [queue] [transfer] [frozen]

AGENTS sets the number of simulated agents in the first.
"""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchfarm.api.session import Session
from benchfarm.fleet.agent_client import AgentClient
from benchfarm.fleet.certificates import kept
from benchfarm.fleet.enrolments import Enrolments
from benchfarm.fleet.identities import COORDINATOR
from benchfarm.home import Home
from benchfarm_agent.rpc.chunks import file_chunks
from benchfarm_agent.rpc.transport import Credentials

FARM = Path(sys.executable).with_name("farm")
SIMULATOR = Path(__file__).absolute().with_name("simulated_agents.py")
STARTER = "models/starter.onnx"


def farm(*arguments):
    start_s, done = time.perf_counter(), subprocess.run([FARM, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:] + done.stdout[-2000:]
    return done.stdout, time.perf_counter() - start_s


def written(content, name="sweep.json"):
    Path(name).write_text(json.dumps(content))
    return name


def row(what, value, target=""):
    print(f"| {what} | {value} | {target} |", flush=True)


def labelled(count):
    return [{"name": "onnxruntime", "label": f"job{n}", "threads": 1} for n in range(count)]


def actor():
    def is_ours(process):
        return process.info["name"].startswith("ray::Coord") and process.cwd().startswith(os.environ["FARM_HOME"])

    return next(filter(is_ours, psutil.process_iter(["name"])))


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def busy_share(spans_by_device):
    """From the first round's start on any device to the last one's end."""
    spans = [span for own in spans_by_device.values() for span in own]
    wall_s = max(end for _, end in spans) - min(start for start, _ in spans)
    return sum(end - start for start, end in spans) / wall_s / len(spans_by_device)


@contextmanager
def lab(inventory):
    farm("up", "-i", written(inventory, "lab.json"))
    try:
        yield
    finally:
        farm("down")


@contextmanager
def simulated_lab(count, round_s):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SIMULATOR, str(count), str(round_s)], **pipes) as simulator:

        def spans():
            print(file=simulator.stdin, flush=True)
            return json.loads(simulator.stdout.readline())

        with lab(json.loads(simulator.stdout.readline())):
            yield spans


@contextmanager
def real_agents(count):
    enrolments, agents, devices = Enrolments(Home.of_user().folder("keys")), [], {}
    with ExitStack() as stack:
        for name in (f"board{n}" for n in range(count)):
            enrolments.credentials("agent", name).write(Path(name))
            options = [f"--credentials={name}", f"--state={name}", f"--lock-file={name}/lock", "--listen=127.0.0.1:0"]
            command = [FARM.with_name("farm-agent"), "serve", *options]
            agents.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            stack.callback(agents[-1].kill)
            devices[name] = {"host": "127.0.0.1", "port": int(agents[-1].stdout.readline().rpartition(":")[2])}
        yield agents, {"devices": devices}


def simulated():
    count = int(os.environ.get("AGENTS", 200))
    jobs = 8000 // count
    with simulated_lab(count, 1) as spans:
        row(f"the coordinator's memory with {count} idle agents", f"{actor().memory_info().rss >> 20} MiB")
        row("`farm devices`", f"{farm('devices')[1]:.1f} s")
        sweep = {"models": STARTER, "measure": {"trials": 1, "warmup": 5, "runs": 200}}
        farm("submit", written({**sweep, "backends": labelled(1), "devices": "board0"}))
        spans()
        before_s = sum(actor().cpu_times()[:2])
        farm("submit", written({**sweep, "backends": labelled(jobs)}))
        row(f"{count} simulated agents with 1 s jobs are busy", f"{busy_share(spans()):.1%}", "95%")
        row(
            "the coordinator's CPU time for a job",
            f"{(sum(actor().cpu_times()[:2]) - before_s) / count / jobs * 1e3:.1f} ms",
        )
        row("its peak memory then", f"{peak_mib(actor().pid):.0f} MiB")
        before_s = sum(actor().cpu_times()[:2])
        time.sleep(30)
        row("its CPU while they idle", f"{(sum(actor().cpu_times()[:2]) - before_s) / 30:.1%} of a core")
        size_bytes = sum(path.stat().st_size for path in Home.of_user().database.parent.iterdir())
        row("the store, for a job", f"{size_bytes / count / jobs / 1e3:.1f} kB")


def real():
    with real_agents(8) as (_, inventory), lab(inventory):
        measure = {"trials": 1, "warmup": 0, "runs": 11, "delay_ms": 1000}
        sweep = written({"models": STARTER, "backends": labelled(6), "measure": measure})
        results = json.loads(farm("submit", sweep, "--format", "json")[0])["results"]
    spans, windows = defaultdict(list), defaultdict(list)
    with Session(Home.of_user(), print) as session:
        for result in results:
            for report in session.archive.rounds(result["job"]).values():
                # From the worker's first step to its last. Only the timed step has a date.
                steps_s = [each.sensors.duration_s for each in report.observations]
                before_s = sum(steps_s[: [each.phase for each in report.observations].index("execute")])
                start_s = result["windows"][0][0] - before_s
                spans[result["device"]["name"]].append([start_s, start_s + sum(steps_s)])
                windows[result["device"]["name"]] += result["windows"]
    row("8 real agents with 10 s jobs that only wait are busy", f"{busy_share(spans):.1%}", "95%")
    row("the same, counting only the timed runs", f"{busy_share(windows):.1%}")


def queue():
    with simulated_lab(200, 600):
        sweep = {"models": {"path": STARTER, "dims": {"batch": list(range(1, 101))}}, "backends": labelled(5)}
        run, took_s = farm("submit", written(sweep), "--detach")
        assert json.loads(farm("status", "--format", "json")[0])["runs"][0]["total_jobs"] == 100_000
        row("100,000 jobs on 200 devices are planned and queued", f"{took_s:.1f} s", "10 s")
        row("the coordinator's peak memory then", f"{peak_mib(actor().pid):.0f} MiB")
        row("`farm status` then", f"{farm('status')[1]:.1f} s")
        row("`farm cancel` then", f"{farm('cancel', run.strip())[1]:.1f} s")


def transfer():
    rows = 2_000_000_000 // 16
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]> main (int64[3] rows) => (float[3, 4] y) { y = Gather(table, rows) }'
    )
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 4], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    Path("big.onnx").write_bytes(model.SerializeToString())
    np.random.default_rng(0).random((rows, 4), np.float32).tofile("table.bin")
    home = Home.of_user()
    cache, keys = home.artifacts, home.folder("keys")
    sha256 = cache.add(file_chunks(Path("table.bin")))
    os.sync()

    async def rate_mb_per_s(port):
        name, credentials = Enrolments(keys).find("agent", "board0").name, Credentials.read(kept(keys, COORDINATOR))
        client, start_s = AgentClient(f"127.0.0.1:{port}", name, credentials), time.perf_counter()
        await client.upload(sha256, cache, None)
        return 2000 / (time.perf_counter() - start_s)

    with real_agents(1) as ((agent,), inventory), lab(inventory):
        rates = []
        for _ in range(3):
            rates.append(asyncio.run(rate_mb_per_s(inventory["devices"]["board0"]["port"])))
            Path("board0/artifacts", sha256).unlink()
        row("2 GB to an agent's disk, over TLS on loopback", f"{sorted(rates)[1]:.0f} MB/s", "300 MB/s")
        for turn, target in (("first", ""), ("second", "none of the model")):
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            took_s = farm("bench", "big.onnx", "--set", "measure.trials=1")[1]
            sent_mb = (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / 1e6
            row(f"all traffic of that model's {turn} submit", f"{sent_mb:,.2f} MB, in {took_s:.1f} s", target)
        row("the agent's peak memory", f"{peak_mib(agent.pid):.0f} MiB", "100 MiB")


def frozen():
    with real_agents(1) as ((agent,), inventory), lab(inventory), Session(Home.of_user(), print) as session:

        def time_until_s(is_away):
            start_s = time.perf_counter()
            while (session.client(None).status().devices[0].state == "away") != is_away:
                time.sleep(0.02)
            return time.perf_counter() - start_s

        for what in ("an idle", "a working"):
            times_s = []
            for _ in range(6):
                time.sleep(random.uniform(1, 4))
                agent.send_signal(signal.SIGSTOP)
                times_s.append(time_until_s(True))
                agent.send_signal(signal.SIGCONT)
                time_until_s(False)
            row(f"{what} agent is frozen, and noticed (longest of 6)", f"{max(times_s):.1f} s", "10 s")
            farm("bench", STARTER, "--set", "measure.delay_ms=1000", "--set", "measure.runs=900", "--detach")


if __name__ == "__main__":
    print("| what | measured | target |\n| --- | ---: | ---: |")
    parts = {part.__name__: part for part in (simulated, real, queue, transfer, frozen)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            # The agents share this machine's cores, and with sensors they would see each other and measure again.
            os.environ.update(FARM_HOME=f"{folder}/home", FARM_SYSTEM_ROOT=f"{folder}/none")
            farm("init")
            parts[name]()
