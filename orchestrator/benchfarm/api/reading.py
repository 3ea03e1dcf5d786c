"""Reading the store, which needs no coordinator."""

import getpass
import os
from contextlib import closing

from benchfarm.home import Home
from benchfarm.scheduler.documents import run_document
from benchfarm.spec.result import RunDocument, RunFacts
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
        return store.rounds(job_id)
