"""A client's side of starting, sharing and stopping the coordinator."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchfarm.home import Home, cache_limit_bytes
from benchfarm.scheduler.presence import HostRecord, Presence, Roster, is_free, locked
from benchfarm.scheduler.waiting import Waiting
from benchfarm.spec.errors import FarmError
from benchfarm.spec.inventory import Devices

Notify = Callable[[str], None]
_EXIT_WITHIN_S = 60
_NOT_SHARED = (
    "waiting for the runs of another command's coordinator, which cannot be shared. "
    "`farm status` lists them, and `farm down` stops it"
)


def running(home: Home) -> HostRecord | None:
    presence = Presence(home)
    with locked(presence.starting, fcntl.LOCK_EX):
        return presence.running()


def running_lab(home: Home) -> HostRecord | None:
    record = running(home)
    return record if record and record.is_lab else None


@contextmanager
def coordinator(home: Home, wanted: HostRecord | None, waiting: Waiting) -> Iterator[HostRecord | None]:
    """Use the running coordinator, or start the wanted one. The last client to leave waits until it is gone."""
    presence = Presence(home)
    while True:
        record = None
        try:
            with locked(presence.clients, fcntl.LOCK_SH):
                with locked(presence.starting, fcntl.LOCK_EX), _signals_deferred():
                    record = presence.running() or (wanted and _start(home, presence, wanted, waiting.notify))
                    is_usable = record is None or wanted is None or _share(presence, record, wanted)
                if is_usable:
                    yield record
                    return
        finally:
            if record and record.exit_when_idle:
                _see_off(presence, record)
        with waiting.bounded(_NOT_SHARED) as begin:
            begin()
            locked(presence.alive, fcntl.LOCK_SH).close()


def change_inventory(home: Home, inventory: Devices, path: Path | None) -> None:
    presence = Presence(home)
    with locked(presence.starting, fcntl.LOCK_EX):
        if record := presence.running():
            _revise(presence, record, inventory, path)


def settled_roster(home: Home) -> Roster | None:
    """The devices of a coordinator that serves, once it has caught up with their last change."""
    presence, deadline_s = Presence(home), time.monotonic() + _EXIT_WITHIN_S
    while presence.is_alive():
        with suppress(FileNotFoundError):
            roster = presence.read_roster()
            if roster.stamp == presence.read_record().stamp():
                return roster
        if time.monotonic() > deadline_s:
            raise FarmError(f"the coordinator did not take its inventory in {_EXIT_WITHIN_S} s; see {presence.log}")
        time.sleep(0.02)
    return None


def _share(presence: Presence, record: HostRecord, wanted: HostRecord) -> bool:
    """One that no `farm up` started takes on more devices, as long as no name gets two meanings."""
    if record.is_lab or wanted.is_lab:
        return record.is_lab
    if any(record.inventory.get(name, spec) != spec for name, spec in wanted.inventory.items()):
        return False
    if wanted.inventory.keys() - record.inventory.keys():
        _revise(presence, record, record.inventory | wanted.inventory, None)
    return True


def _revise(presence: Presence, record: HostRecord, inventory: Devices, path: Path | None) -> None:
    changes = {"inventory": inventory, "inventory_path": path, "revision": record.revision + 1}
    presence.write(record.model_copy(update=changes))


def stop(presence: Presence, record: HostRecord) -> None:
    if presence.is_alive():
        with suppress(ProcessLookupError):
            os.kill(record.pid, signal.SIGTERM)
    _wait_for_exit(record.pid)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """An interrupt in the middle of starting the host would leave a process that we do not know to wait for."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda caught, _: arrived.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in arrived:
            signal.raise_signal(caught)


def _start(home: Home, presence: Presence, wanted: HostRecord, notify: Notify) -> HostRecord:
    notify("starting the coordinator")
    cache_limit_bytes()  # So that a bad setting is refused here.
    presence.address.unlink(missing_ok=True)
    presence.roster.unlink(missing_ok=True)
    presence.write(wanted)  # A full disk shows before there is a process to clear up.
    with suppress(FileNotFoundError):
        presence.log.replace(presence.log.with_suffix(".previous"))
    with locked(presence.alive, fcntl.LOCK_EX) as alive, presence.log.open("a") as log:
        host = subprocess.Popen(
            [sys.executable, "-m", "benchfarm.scheduler.host", str(home.root), str(alive.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=presence.log.parent,
            pass_fds=[alive.fileno()],
            start_new_session=True,  # Ctrl-C is for this client's run, and other clients may come.
        )
    record = wanted.model_copy(update={"pid": host.pid})
    presence.write(record)
    threading.Thread(target=host.communicate, args=[record.model_dump_json().encode()], daemon=True).start()
    return record


def _see_off(presence: Presence, record: HostRecord) -> None:
    deadline_s = time.monotonic() + 0.1
    # A lock that is taken means other clients, who stay, or the host on its way out, or a client who is leaving too.
    while presence.is_alive() and time.monotonic() < deadline_s:
        if is_free(presence.clients, fcntl.LOCK_EX):
            deadline_s = time.monotonic() + 0.1
        locked(presence.clients, fcntl.LOCK_SH).close()
        time.sleep(0.01)
    with locked(presence.starting, fcntl.LOCK_EX):
        running = presence.running()
    if running is None or running.pid != record.pid:
        _wait_for_exit(record.pid)


def _wait_for_exit(pid: int) -> None:
    deadline_s = time.monotonic() + _EXIT_WITHIN_S
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline_s:
                raise FarmError(f"the coordinator (process {pid}) did not exit in {_EXIT_WITHIN_S} s")
            time.sleep(0.005)
