"""Submitting and resuming runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchfarm.api.planning import Planned, plan_run
from benchfarm.api.reading import current_user, open_store
from benchfarm.api.request import read_request
from benchfarm.home import Home
from benchfarm.rpc.coordinator_pb2 import Progress
from benchfarm.scheduler.client import CoordinatorClient
from benchfarm.scheduler.documents import run_document
from benchfarm.scheduler.launcher import coordinator
from benchfarm.scheduler.presence import HostRecord
from benchfarm.spec.document import Document, Source
from benchfarm.spec.errors import FarmError
from benchfarm.spec.events import Observer
from benchfarm.spec.inventory import Devices
from benchfarm.spec.result import Result, RunDocument
from benchfarm.store.references import find_run


def submit(sweep: Source, inventory: Source | None = None) -> RunDocument:
    """Run a sweep, given as a path or a dict, and return its run document.

    Jobs that fail are results too. Raises BadInput if nothing could be planned, and FarmError if the farm broke.
    """
    home, observer = Home.of_user(), Observer()
    request = read_request(Document.load(sweep, "sweep"), inventory)
    return run_plan(home, plan_run(home, request, observer.notice), observer)


def run_plan(home: Home, planned: Planned, observer: Observer) -> RunDocument:
    with _client(home, planned.plan.inventory, observer) as client:
        client.upload(planned.files)
        client.submit(planned.plan)
        return _execute(client, planned.plan.id, observer)


def resume_run(home: Home, reference: str | None, failed: bool, observer: Observer) -> RunDocument:
    with open_store() as store:
        run_id = find_run(store, reference, current_user())
        statuses = store.jobs_by_status(run_id)
        if "pending" not in statuses and not (failed and statuses.keys() & {"failed", "mismatch"}):
            observer.notice(f"run {run_id} has nothing left to run")
            return run_document(store, run_id)
        inventory = store.plan(run_id).inventory
    with _client(home, inventory, observer) as client:
        if failed:
            client.retry_failed(run_id)
        return _execute(client, run_id, observer)


@contextmanager
def _client(home: Home, inventory: Devices, observer: Observer) -> Iterator[CoordinatorClient]:
    wanted = HostRecord(inventory=inventory, is_lab=False, exit_when_idle=True)
    with coordinator(home, wanted, observer.notice), closing(CoordinatorClient(home, observer.notice)) as client:
        yield client


def _execute(client: CoordinatorClient, run_id: str, observer: Observer) -> RunDocument:
    def on_progress(progress: Progress) -> None:
        if progress.HasField("result_json"):
            result = Result.model_validate_json(progress.result_json)
            observer.finished(result, progress.finished_jobs, progress.total_jobs)
        else:
            observer.working(progress.activity, progress.finished_jobs, progress.total_jobs)

    observer.started(run_id)
    try:
        client.execute(run_id, on_progress)
        return client.get_run(run_id)
    except FarmError as error:
        raise FarmError(f"{error}\n  Finished results are kept, and `farm resume {run_id}` runs the rest.") from None
