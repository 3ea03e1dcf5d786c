"""A worker that goes wrong costs one job, and leaves the device clean."""

import json
import os
from pathlib import Path

import pytest

from support import PLANTED_ENV, QUICK, by_axis, planted


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_fault_becomes_one_result_and_the_sweep_goes_on(lab):
    backends = [
        planted("segfault", fault="segfault", at_run=4),
        planted("hang", fault="hang", at_run=2),
        planted("exit", fault="exit", at_run=0),
        planted("too_much", fault="too_much"),
        planted("orphans", fault="orphan_then_die"),
        planted("error", fault="fail"),
        "onnxruntime",
    ]

    document = lab.submit({"models": "tiny.onnx", "backends": backends, "measure": {**QUICK, "timeout_s": 3}}, status=1)

    results = by_axis(document, "backend")
    assert results.pop("onnxruntime")["status"] == "ok"
    errors = {name: result["error"] for name, result in results.items()}
    assert {name: (error["kind"], error["phase"]) for name, error in errors.items()} == {
        "segfault": ("crash", "execute"),
        "hang": ("timeout", "warmup"),
        "exit": ("crash", "load"),
        "too_much": ("out_of_memory", "first_run"),
        "orphans": ("crash", "first_run"),
        "error": ("runtime", "first_run"),
    }
    assert {(result["status"], result["latency_ms"]) for result in results.values()} == {("failed", None)}
    assert "SIGSEGV; its last words:\nabout to read address 0" in errors["segfault"]["message"]
    assert "a call that never returns" in errors["hang"]["message"]
    assert "status 7" in errors["exit"]["message"]
    assert "in fail\n" in lab.run("logs", results["error"]["job"]).stdout
    assert lab.processes("sleep") + lab.processes("bootstrap.py") == []


@pytest.fixture
def small_cgroup():
    for parent, limit in (("/sys/fs/cgroup/memory", "memory.limit_in_bytes"), ("/sys/fs/cgroup", "memory.max")):
        group = Path(parent) / f"benchfarm-test-{os.getpid()}"
        if os.access(parent, os.W_OK) and Path(parent, "cgroup.procs").exists():
            group.mkdir()
            try:
                if (group / limit).exists():
                    (group / limit).write_text(str(200 << 20))
                    yield group
                    return
            finally:
                group.rmdir()
    pytest.skip("needs the right to make a memory cgroup")


def test_a_kill_by_the_kernel_is_out_of_memory(small_cgroup, farm):
    inventory = farm.planted_inventory(env={**PLANTED_ENV, "PLANTED_CGROUP": small_cgroup})
    sweep = {"models": "tiny.onnx", "backends": [planted("greedy", fault="fill_cgroup"), "onnxruntime"]}

    greedy, modest = farm.submit(sweep, "-i", inventory, status=1)["results"]

    assert (greedy["error"]["kind"], modest["status"]) == ("out_of_memory", "ok")


def test_the_timeout_counts_time_without_progress(lab):
    measure = {"trials": 1, "warmup": 0, "runs": 30, "timeout_s": 1.5, "build_timeout_s": 30}

    document = lab.submit(
        {"models": "tiny.onnx", "backends": planted("p", run_ms=100, load_ms=2000), "measure": measure}
    )

    assert document["results"][0]["latency_ms"]["runs"] == 30


def test_load_is_kept_out_of_the_latency(lab):
    (result,) = lab.submit({"models": "tiny.onnx", "backends": planted("p", run_ms=40, load_ms=500)})["results"]

    assert 40 <= result["latency_ms"]["min"] <= result["latency_ms"]["max"] < 500 <= result["phases_ms"]["load"]


def test_given_counts_are_obeyed_in_a_fresh_process_for_each_trial(lab, tmp_path):
    measure = {"trials": 4, "warmup": 5, "runs": 7, "min_time_s": 30, "check": False}
    backend = planted("p", journal=tmp_path / "journal")

    (result,) = lab.submit({"models": "tiny.onnx", "backends": backend, "measure": measure})["results"]

    assert (result["latency_ms"]["runs"], result["latency_ms"]["trials"], len(result["windows"])) == (28, 4, 4)
    assert "ran 13 times" in lab.run("logs", result["job"]).stdout  # The first run is counted apart.
    assert len({worker["pid"] for worker in read_journal(tmp_path / "journal")}) == 4


def test_times_bound_the_counts_that_are_not_given(lab):
    def run(run_ms, **measure):
        sweep = {"models": "tiny.onnx", "backends": planted("p", run_ms=run_ms), "measure": {"trials": 2, **measure}}
        return lab.submit(sweep)["results"][0]

    assert sum(end - start for start, end in run(1, min_time_s=1)["windows"]) >= 1
    assert run(300, max_time_s=1)["latency_ms"]["runs"] <= 4


def test_more_samples_and_more_output_than_a_pipe_or_a_message_holds(lab):
    measure = {"trials": 1, "runs": 600_000}

    (result,) = lab.submit({"models": "tiny.onnx", "backends": "onnxruntime", "measure": measure})["results"]
    (loud,) = lab.submit({"models": "tiny.onnx", "backends": planted("p", fault="chatter")})["results"]

    assert result["latency_ms"]["runs"] == 600_000
    assert lab.run("logs", loud["job"]).stdout.endswith("x\nran 9 times\n")


def test_a_job_sees_nothing_of_the_one_before_or_of_the_users_environment(farm):
    farm.env["AWS_SECRET_ACCESS_KEY"] = "secret"
    journal = farm.folder / "journal"
    backends = [planted("first", journal=journal, fault="pollute"), planted("second", journal=journal)]

    farm.submit({"models": "tiny.onnx", "backends": backends}, "-i", farm.planted_inventory())

    first, second = read_journal(journal)
    assert first["env"] == second["env"]
    assert "AWS_SECRET_ACCESS_KEY" not in first["env"]
