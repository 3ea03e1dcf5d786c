"""What a user waits for, and what an idle agent costs. Prints medians as a Markdown table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import benchfarm

FARM = Path(sys.executable).with_name("farm")
REPEATS = 11


def median_s(action, repeats=REPEATS):
    times_s = []
    for _ in range(repeats):
        start_s = time.perf_counter()
        action()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def farm(*arguments, status=0):
    done = subprocess.run([FARM, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr


def from_nothing():
    with tempfile.TemporaryDirectory(dir=".") as home:
        os.environ["FARM_HOME"] = home
        farm("submit", "one.yaml")


def idle_agent_mib(home):
    (agent,) = (p for p in psutil.process_iter(["cmdline"]) if f"--state={home}" in " ".join(p.info["cmdline"] or ()))
    return agent.memory_info().rss / (1 << 20)


def main():
    farm("init")
    Path("one.yaml").write_text("models: models/starter.onnx\nmeasure: {trials: 1}\n")
    Path("bad.yaml").write_text("models: models/starter.onnx\nmeasure: {trails: 1}\n")
    axes = f"dims: {{batch: {list(range(1, 101))}}}}}\nbackends: {{threads: {list(range(1, 101))}}}\n"
    Path("many.yaml").write_text("models: {path: models/starter.onnx, " + axes)

    def row(what, value, target="", unit="s"):
        print(f"| {what} | {value:.{2 if unit == 's' else 0}f} {unit} | {target and f'{target} {unit}'} |", flush=True)

    print("| what | median | target |\n| --- | ---: | ---: |")
    row("`farm --help`", median_s(lambda: farm("--help")), 0.4)
    row("a refusal (unknown key)", median_s(lambda: farm("submit", "bad.yaml", status=2)), 0.4)
    row("one small ONNX job, one trial, from an empty `FARM_HOME`", median_s(from_nothing), 5)
    home = os.environ["FARM_HOME"] = str(Path("home").absolute())
    farm("up")
    try:
        row("the same with `farm up`", median_s(lambda: farm("submit", "one.yaml")), 1.2)
        row("the same through `benchfarm.submit`", median_s(lambda: benchfarm.submit("one.yaml")))
        row("the same with three trials", median_s(lambda: farm("bench", "models/starter.onnx")))
        row("`farm results`", median_s(lambda: farm("results")))
        row("`--dry-run` of 10,000 jobs", median_s(lambda: farm("submit", "many.yaml", "--dry-run"), 3))
        row("an idle agent's RSS, after these jobs", idle_agent_mib(home), 60, "MiB")
    finally:
        farm("down")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
