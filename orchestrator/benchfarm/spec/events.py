"""What a client is told while a run goes on."""

from benchfarm.spec.result import Result

WAITING_FOR_HOST = "waiting for another benchmark on this machine"


class Observer:
    """Ignores everything. The command line's subclasses show it."""

    run_id: str | None = None

    def started(self, run_id: str) -> None:
        self.run_id = run_id

    def notice(self, text: str) -> None:
        pass

    def working(self, activity: str, finished_jobs: int, total_jobs: int) -> None:
        pass

    def finished(self, result: Result, finished_jobs: int, total_jobs: int) -> None:
        pass
