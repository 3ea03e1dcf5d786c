"""Writing a job's files out of the cache."""

import zipfile
from pathlib import Path

import numpy as np

from benchfarm.analysis.observations import observed, rounds_named
from benchfarm.api.reading import job_reports, open_store
from benchfarm.home import Home
from benchfarm.plan.rounds import first_trial_steps, worker_for
from benchfarm.spec.errors import BadInput
from benchfarm.spec.result import Result
from benchfarm_agent.rpc.agent_pb2 import Round
from benchfarm_agent.service.replay import write_replay
from benchfarm_agent.service.round_runner import needed_files
from benchfarm_agent.worker.tensors import read_tensors


def export_tensors(result: Result, folder: Path) -> None:
    """Write what the model was fed and what it answered. Quantised outputs become real values."""
    cache = Home.of_user().artifacts
    first_runs = observed(rounds_named(job_reports(result.job), "trial")[:1], "first_run")
    digests = {"inputs": _inputs(result)} | ({"outputs": first_runs[0].outputs_sha256} if first_runs else {})
    _require(set(digests.values()), result)
    folder.mkdir(parents=True, exist_ok=True)
    for name, sha256 in digests.items():
        # Not numpy.savez: it takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(folder / f"{name}.npz", "w") as archive:
            for tensor in read_tensors(cache.path(sha256)):
                with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as file:
                    np.save(file, tensor.real_values())


def export_repro(run_id: str, result: Result, folder: Path) -> None:
    """Write one trial of the job, for `farm-agent run`."""
    with open_store() as store:
        plan = store.plan(run_id)
    job = next(job for job in plan.jobs if job.key == result.key)
    inputs_sha256 = _inputs(result)
    worker = worker_for(job.backend, plan.variants[job.variant], inputs_sha256, plan.inventory[job.device].env)
    round_ = Round(id=result.job, workers=[worker], steps=first_trial_steps(plan.measure, job.gate_samples, []))
    _require(needed_files(round_), result)
    write_replay(round_, Home.of_user().artifacts, folder)


def _inputs(result: Result) -> str:
    if result.inputs_sha256 is None:
        raise BadInput(f"job {result.job} is {result.status}, and has not run", "Only a job that has run has files.")
    return result.inputs_sha256


def _require(digests: set[str], result: Result) -> None:
    if not all(sha256 in Home.of_user().artifacts for sha256 in digests):
        raise BadInput(f"the files of job {result.job} are no longer in the cache", "Submit its sweep again.")
