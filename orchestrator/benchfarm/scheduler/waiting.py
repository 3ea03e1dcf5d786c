"""A client's waits before its run is in the queue, which `--max-wait` bounds too."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchfarm.spec.errors import Overdue
from benchfarm.spec.events import WAITING_FOR_HOST
from benchfarm_agent.service.host_lock import HostLock, default_lock_path


class Waiting:
    def __init__(self, notify: Callable[[str], None], max_wait_s: float | None = None) -> None:
        """A limit needs the main thread."""
        self.notify = notify
        self._max_wait_s = max_wait_s

    @contextmanager
    def bounded(self, activity: str) -> Iterator[Callable[[], None]]:
        """Yields a call for when the wait really begins."""

        def give_up(*_: object) -> None:
            raise Overdue(f"--max-wait passed while {activity}")

        def begin() -> None:
            self.notify(activity)
            if self._max_wait_s is not None and not signal.getitimer(signal.ITIMER_REAL)[0]:
                signal.signal(signal.SIGALRM, give_up)  # Nothing else ends a wait for a file lock.
                signal.setitimer(signal.ITIMER_REAL, self._max_wait_s)

        try:
            yield begin
        finally:
            if self._max_wait_s is not None:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def for_host(self) -> float:
        """Until nothing on this machine is being timed. Returns the seconds that it took."""
        start_s = time.monotonic()
        with (
            self.bounded(WAITING_FOR_HOST) as begin,
            HostLock(default_lock_path()).hold(exclusive=False, on_wait=begin),
        ):
            return time.monotonic() - start_s
