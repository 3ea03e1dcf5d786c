"""How the processes of one FARM_HOME know of each other: by file locks, which `kill -9` cannot leave stale."""

import fcntl
from pathlib import Path
from typing import IO

from benchfarm.home import Home
from benchfarm.spec.inventory import Devices
from benchfarm.spec.result import Record


class HostRecord(Record):
    """What a coordinator was started with."""

    inventory: Devices
    is_lab: bool  # Started by `farm up`.
    exit_when_idle: bool
    pid: int = 0


class Presence:
    def __init__(self, home: Home) -> None:
        folder = home.folder("coordinator")
        self.alive = folder / "alive.lock"  # Held by the host process.
        self.clients = folder / "clients.lock"  # Shared by clients. The host takes it alone in order to exit.
        self.starting = folder / "starting.lock"  # Held while looking for a coordinator, and starting one.
        self.record = folder / "host.json"
        self.address = folder / "address"
        self.log = folder / "log"

    def is_alive(self) -> bool:
        return not is_free(self.alive, fcntl.LOCK_SH)

    def running(self) -> HostRecord | None:
        """The caller holds `starting`."""
        return HostRecord.model_validate_json(self.record.read_text()) if self.is_alive() else None

    def publish(self, address: str) -> None:
        partial = self.address.with_suffix(".partial")
        partial.write_text(address)
        partial.replace(self.address)


def locked(path: Path, mode: int) -> IO[str]:
    """Close the file to release it."""
    file = path.open("a")
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def is_free(path: Path, mode: int) -> bool:
    try:
        locked(path, mode | fcntl.LOCK_NB).close()
    except BlockingIOError:
        return False
    return True
