"""The process that holds an embedded Ray, the coordinator actor and the local agents, and takes them all with it."""

import fcntl
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchfarm.fleet.certificates import kept
from benchfarm.fleet.identities import COORDINATOR, OWNER
from benchfarm.fleet.local_agents import LocalAgent
from benchfarm.home import Home
from benchfarm.scheduler.presence import HostRecord, Presence, locked
from benchfarm_agent.service.descendants import adopt_orphans, kill_descendants
from benchfarm_agent.service.host_lock import HostLock, default_lock_path
from benchfarm_agent.service.lifeline import Lifeline

_log = logging.getLogger("host")


class Host:
    def __init__(self, home: Home, record: HostRecord, alive_descriptor: int) -> None:
        self._home = home
        self._record = record
        self._alive_descriptor = alive_descriptor
        self._presence = Presence(home)
        self._stopping = threading.Event()
        # Not TMPDIR: Ray puts Unix sockets here, whose paths must be short.
        self._scratch = Path(tempfile.mkdtemp(prefix="farm-", dir="/tmp"))

    def run(self) -> None:
        adopt_orphans()
        self._lifeline = Lifeline(os.getpid(), keep_open=[self._alive_descriptor], scratch=self._scratch)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            if self._record.exit_when_idle:
                self._stop_after(self._wait_for_no_clients)
            self._stop_after(self._serve)
            self._stopping.wait()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._stopping.set()
        # Every write is durable once it is made, so there is nothing for a polite, slow shutdown to save.
        self._presence.address.unlink(missing_ok=True)
        # Before the kill too, since Ray may end this process as soon as it sees its raylet die.
        shutil.rmtree(self._scratch, ignore_errors=True)
        kill_descendants()
        shutil.rmtree(self._scratch, ignore_errors=True)
        fcntl.flock(self._alive_descriptor, fcntl.LOCK_UN)
        os.killpg(0, signal.SIGKILL)  # Ourselves, and whatever a start-up that was cut short has launched since.

    def _stop_after(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception:
                if not self._stopping.is_set():
                    _log.exception("the coordinator stops")
            finally:
                self._stopping.set()

        threading.Thread(target=run, daemon=True).start()

    def _wait_for_no_clients(self) -> None:
        # Kept until we exit, so that a client who comes now waits, and then starts a coordinator of its own.
        self._clients_lock = locked(self._presence.clients, fcntl.LOCK_EX)

    def _serve(self) -> None:
        # Starting Ray takes two cores for two seconds, which would spoil another farm's measurement.
        with HostLock(default_lock_path()).hold(exclusive=False):
            for identity in (COORDINATOR, OWNER):
                kept(self._home.folder("keys"), identity)
            inventory = self._record.inventory
            agents = {name: LocalAgent(self._home, name, spec, self._stopping) for name, spec in inventory.items()}
            from benchfarm.scheduler.embedded_ray import start_coordinator

            serve = start_coordinator(
                self._home,
                inventory,
                self._scratch,
                lambda: {name: agent.supervise() for name, agent in agents.items()},
            )
        serve()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(levelname)s %(message)s")
    os.set_inheritable(int(sys.argv[2]), False)
    Host(Home(Path(sys.argv[1])), HostRecord.model_validate_json(sys.stdin.read()), int(sys.argv[2])).run()
