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

import psutil

from benchfarm.home import Home
from benchfarm.scheduler.presence import HostRecord, Presence, is_free, locked
from benchfarm.spec.errors import FarmError

Notify = Callable[[str], None]
_EXIT_WITHIN_S = 60


def running_lab(home: Home) -> HostRecord | None:
    presence = Presence(home)
    with locked(presence.starting, fcntl.LOCK_EX):
        record = presence.running()
    return record if record and record.is_lab else None


@contextmanager
def coordinator(home: Home, wanted: HostRecord, notify: Notify) -> Iterator[HostRecord]:
    """Use the running coordinator, or start one. The last client to leave waits until it is gone."""
    presence = Presence(home)
    while True:
        record = None
        try:
            with locked(presence.clients, fcntl.LOCK_SH):
                with locked(presence.starting, fcntl.LOCK_EX), _signals_deferred():
                    record = presence.running() or _start(home, presence, wanted, notify)
                if record.is_lab or (not wanted.is_lab and record.inventory == wanted.inventory):
                    yield record
                    return
        finally:
            if record and record.exit_when_idle:
                _see_off(presence, record)
        notify("waiting for another command to finish, since its coordinator cannot be shared")
        locked(presence.alive, fcntl.LOCK_SH).close()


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
    presence.address.unlink(missing_ok=True)
    with locked(presence.alive, fcntl.LOCK_EX) as alive, presence.log.open("w") as log:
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
    presence.record.write_text(record.model_dump_json())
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
