"""The machine-wide lock that keeps timing exclusive, between agents, farms and users."""

from __future__ import annotations

import fcntl
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator

from benchfarm_agent.boards.system_files import text


def default_lock_path() -> Path:
    # Not TMPDIR: that differs between users, and the lock must not.
    return Path(os.environ.get("FARM_LOCK_FILE") or "/tmp/benchfarm.lock")


class HostLock:
    """Held alone while timing, and shared by heavy work that would disturb it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def hold(self, *, exclusive: bool, on_wait: Callable[[], None] = lambda: None) -> Iterator[int]:
        """Yield the locked descriptor. A process that inherits it keeps the lock for as long as it lives."""
        with _opened(self.path) as lock:
            # flock is not fair. Waiting inside the gate stops later arrivals from overtaking.
            with _opened(self.path.with_name(self.path.name + ".gate")) as gate:
                for descriptor, alone in ((gate, True), (lock, exclusive)):
                    mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
                    try:
                        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                    except BlockingIOError:
                        on_wait()
                        fcntl.flock(descriptor, mode)
            yield lock

    def identity(self) -> str:
        """The same for all who share this lock, whatever their paths and addresses."""
        with _opened(self.path) as lock:
            status = os.fstat(lock)
        return f"{text('/proc/sys/kernel/random/boot_id')}:{status.st_dev}:{status.st_ino}"


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    # Linux refuses O_CREAT on another user's file in /tmp, so create and open are separate steps.
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
