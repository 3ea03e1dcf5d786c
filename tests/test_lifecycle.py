"""Starting, sharing, interrupting and killing the farm: nothing is lost, and no process is left."""

import json
import signal
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from support import QUICK, Farm, planted, wait_until


def statuses(farm):
    return [result["status"] for result in farm.json("results")["results"]]


def is_stuck(farm):
    with suppress(FileNotFoundError):  # Rounds come and go.
        return any("never returns" in log.read_text() for log in farm.home.glob("agents/*/scratch/*/0/log"))


def start_stuck_run(farm, *arguments):
    """Five jobs, of which the third hangs for as long as the file `stuck` exists."""
    stuck, journal = farm.write("", "stuck"), farm.folder / "journal"
    backends = [planted(f"job{n}", journal=journal, mode=n) for n in range(5)]
    backends[2] = planted("job2", journal=journal, mode=2, fault="hang", while_file=stuck)
    sweep = farm.write({"models": "tiny.onnx", "backends": backends, "measure": QUICK})
    submit = farm.start("submit", sweep, "--format", "json", *arguments)
    wait_until(lambda: is_stuck(farm))
    return submit


def jobs_started(farm):
    return [int(json.loads(line)["options"]["mode"]) for line in (farm.folder / "journal").read_text().splitlines()]


def test_init_and_submit_need_no_setup_and_leave_no_process(farm):
    farm.run("init")

    done = farm.run("submit", "sweep.yaml")

    assert farm.processes() == []
    assert [line.split()[2] for line in done.stdout.splitlines()[1:4]] == ["onnxruntime", "onnxruntime", "tflite"]
    assert "[3/3] starter-tflite/tflite/local: ok" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_results_and_resume_runs_the_rest(farm, number):
    submit = start_stuck_run(farm, "-i", farm.planted_inventory())

    submit.send_signal(number)

    partial = json.loads(farm.finish(submit, 130).stdout)
    assert farm.processes() == []
    assert [result["status"] for result in partial["results"]] == ["ok", "ok", "pending", "pending", "pending"]
    assert partial["run"]["finished_at"] is None
    (farm.folder / "stuck").unlink()
    resumed = farm.json("resume")
    assert resumed["results"][:2] == partial["results"][:2]
    assert resumed["run"]["finished_at"] > resumed["run"]["started_at"]
    assert jobs_started(farm) == [0, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("victim", ["client", "benchfarm.scheduler.host", "raylet/raylet", "everything"])
def test_kill_9_loses_no_result_and_leaves_no_process(farm, victim):
    submit = start_stuck_run(farm, "-i", farm.planted_inventory())

    if victim in ("client", "everything"):
        submit.kill()
    else:
        farm.processes(victim)[0].kill()
        assert "farm resume" in farm.finish(submit, 3).stderr
    for process in farm.processes() if victim == "everything" else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()

    wait_until(lambda: not farm.processes(), 15)
    assert statuses(farm) == ["ok", "ok", "pending", "pending", "pending"]
    (farm.folder / "stuck").unlink()
    farm.run("resume")
    assert jobs_started(farm) == [0, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["benchfarm.scheduler.host", "gcs_server", "raylet/raylet"])
def test_a_signal_during_start_up_leaves_no_process(farm, number, moment):
    submit = farm.start("bench", "tiny.onnx")
    wait_until(lambda: farm.processes(moment))

    submit.send_signal(number)

    farm.finish(submit, 130 if number == signal.SIGINT else -number)
    wait_until(lambda: not farm.processes(), 0 if number == signal.SIGINT else 15)


def test_a_killed_agent_is_restarted_and_its_round_run_again(farm):
    submit = start_stuck_run(farm, "-i", farm.planted_inventory())
    (farm.folder / "stuck").unlink()
    (worker,) = farm.processes("bootstrap.py")

    farm.processes("benchfarm_agent serve")[0].kill()

    farm.finish(submit)
    assert not worker.is_running()
    assert jobs_started(farm) == [0, 1, 2, 2, 3, 4]


def test_a_killed_actor_is_restarted_and_no_trial_runs_twice(farm):
    journal = farm.folder / "journal"
    backends = [planted(f"job{n}", journal=journal, mode=n, run_ms=200) for n in range(2)]
    sweep = farm.write({"models": "tiny.onnx", "backends": backends, "measure": {**QUICK, "trials": 3}})
    submit = farm.start("submit", sweep, "-i", farm.planted_inventory(), "--format", "json")
    wait_until(lambda: journal.exists() and len(jobs_started(farm)) >= 2)

    farm.processes("ray::Coordinator")[0].kill()

    results = json.loads(farm.finish(submit).stdout)["results"]
    assert [result["latency_ms"]["runs"] for result in results] == [9, 9]
    assert sorted(jobs_started(farm)) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("second", ["same home", "same home, other devices", "other home"])
def test_two_submits_at_once_both_finish_and_never_time_together(farm, second):
    other = Farm(farm.folder / "other", farm.folder / "host.lock") if second == "other home" else farm
    inventory = farm.write({"defaults": {"host": "local"}, "devices": {"a": None, "b": None}})
    sweep = farm.write({"models": "tiny.onnx", "backends": {"threads": [1, 2]}, "measure": {"min_time_s": 1}})
    arguments = ["submit", sweep, "--format", "json"]

    submits = [farm.start(*arguments), other.start(*arguments, *(["-i", inventory] if "devices" in second else []))]

    results = [result for submit in submits for result in json.loads(farm.finish(submit).stdout)["results"]]
    windows = sorted(window for result in results for window in result["windows"])
    assert len(windows) == 3 * len(results) >= 12
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(windows))
    assert len({result["inputs_sha256"] for result in results}) == 1
    wait_until(lambda: not farm.processes() + other.processes(), 5)


def test_up_keeps_one_coordinator_until_down(farm):
    farm.run("up", "-i", farm.planted_inventory())
    running = {process.pid for process in farm.processes()}
    farm.run("up")

    assert farm.submit({"models": "tiny.onnx", "backends": "planted"})["results"][0]["status"] == "ok"
    assert {process.pid for process in farm.processes()} == running
    other = farm.write({"devices": {"other": {"host": "local"}}})
    assert "farm down" in farm.run("up", "--listen", "127.0.0.1:1", status=2).stderr
    assert 'no device "other"' in farm.refusal("models: tiny.onnx", "-i", other)

    scratch = Path(farm.processes("benchfarm-lifeline")[0].cmdline()[-1])
    assert any(scratch.iterdir())
    farm.run("down")
    assert (farm.processes(), scratch.exists()) == ([], False)
    assert "no coordinator" in farm.run("down").stderr


def test_up_in_the_foreground_stops_with_its_command(farm):
    up = farm.start("up", "--foreground")
    assert "is up" in up.stderr.readline() + up.stderr.readline()

    up.terminate()

    farm.finish(up, 130)
    assert farm.processes() == []


def test_a_killed_client_frees_the_device_for_the_run_that_waits(farm):
    farm.run("up", "-i", farm.planted_inventory())
    stuck = start_stuck_run(farm)
    assert "still running" in farm.run("resume", status=2).stderr
    waiting = farm.start("bench", "tiny.onnx")
    assert "waiting for" in waiting.stderr.readline() + waiting.stderr.readline()

    stuck.kill()

    farm.finish(waiting)
    assert farm.processes("bootstrap.py") == []


def test_resume_keeps_the_trials_that_finished(farm):
    stuck, journal = farm.folder / "stuck", farm.folder / "journal"
    backends = [
        planted(f"job{n}", journal=journal, mode=n, fault="hang", while_file=stuck, run_ms=50) for n in range(2)
    ]
    sweep = farm.write({"models": "tiny.onnx", "backends": backends, "measure": {**QUICK, "trials": 4}})
    submit = farm.start("submit", sweep, "-i", farm.planted_inventory())
    wait_until(lambda: journal.exists() and len(jobs_started(farm)) >= 2)
    stuck.touch()
    wait_until(lambda: is_stuck(farm))
    submit.terminate()
    farm.finish(submit, 130)
    stuck.unlink()

    results = farm.json("resume")["results"]

    assert [result["latency_ms"]["trials"] for result in results] == [4, 4]
    assert len(jobs_started(farm)) == 9


def test_resume_failed_runs_only_the_failed_jobs_again(farm):
    broken, journal = farm.write("", "broken"), farm.folder / "journal"
    backends = [
        planted("a", journal=journal, mode=0),
        planted("b", journal=journal, mode=1, fault="exit", while_file=broken),
    ]
    farm.submit({"models": "tiny.onnx", "backends": backends}, "-i", farm.planted_inventory(), status=1)
    broken.unlink()

    farm.run("resume", status=1)
    farm.run("resume", "--failed")

    assert (statuses(farm), jobs_started(farm)) == (["ok", "ok"], [0, 1, 1])
