"""Reading the store, which needs no coordinator."""

import getpass
import os
from contextlib import closing
from pathlib import Path

from benchfarm.home import Home
from benchfarm.scheduler.documents import run_document
from benchfarm.spec.errors import BadInput
from benchfarm.spec.result import Result, RunDocument, RunFacts
from benchfarm.store.database import Store
from benchfarm.store.references import find_job, find_run
from benchfarm_agent.rpc.agent_pb2 import Report


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # Containers run under ids that have no name.
        return str(os.getuid())


def open_store() -> closing[Store]:
    return closing(Store(Home.of_user().database))


def list_runs(limit: int | None) -> list[tuple[RunFacts, str, dict[str, int]]]:
    with open_store() as store:
        return [(run, user, store.jobs_by_status(run.id)) for run, user in store.runs()[:limit]]


def read_run(reference: str | None) -> RunDocument:
    with open_store() as store:
        return run_document(store, find_run(store, reference, current_user()))


def read_job(reference: str) -> RunDocument:
    """Its run, cut down to this job."""
    with open_store() as store:
        run_id, result = find_job(store, reference, current_user())
        return RunDocument(run=store.run(run_id)[0], results=[result], gates=[])


def job_reports(job_id: str) -> dict[str, Report]:
    with open_store() as store:
        return {stored.name: Report.FromString(stored.report) for stored in store.rounds(job_id)}


def export_tensors(result: Result, folder: Path) -> list[Path]:
    """Write what the model was fed and what it answered. Quantised outputs become real values."""
    import zipfile

    import numpy as np

    from benchfarm_agent.worker.tensors import read_tensors

    home = Home.of_user()
    with open_store() as store:
        outputs_sha256 = next((stored.outputs_sha256 for stored in store.rounds(result.job)), None)
    digests = {"inputs": result.inputs_sha256, "outputs": outputs_sha256}
    files = {folder / f"{name}.npz": sha256 for name, sha256 in digests.items() if sha256 and sha256 in home.artifacts}
    if not files:
        raise BadInput(f"job {result.job} has no stored tensors", "Only a job that has run has them.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, sha256 in files.items():
        # Not numpy.savez: it takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(path, "w") as archive:
            for tensor in read_tensors(home.artifacts.path(sha256)):
                with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as file:
                    np.save(file, tensor.real_values())
    return list(files)
