"""The agent where no unit can run: a shell in a session of its own, which restarts it until the next reboot."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import time
from contextlib import suppress

from benchfarm_agent.setup import account
from benchfarm_agent.setup.commands import SetupError
from benchfarm_agent.setup.layout import Layout

_EXITED = "the agent exited with status"
_LOOP = f'while :; do "$1"; echo "{_EXITED} $?"; sleep 1; done'
_STOP_WITHIN_S = 20


class Detached:
    kind = "detached"

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pid_file = layout.root / "agent.pid"
        self._log_file = layout.root / "agent.log"

    def start(self) -> None:
        self._pid_file.touch(mode=0o600)
        with self._pid_file.open() as held, self._log_file.open("wb") as log:
            # The shell and the agent inherit this lock. Unlike a process id, it is nobody else's after a reboot.
            fcntl.flock(held, fcntl.LOCK_EX)
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _LOOP, "benchfarm-agent", str(self._layout.current / "serve")],
                stdin=subprocess.DEVNULL,  # SSH waits for every stream of its own to close.
                stdout=log,
                stderr=log,
                pass_fds=[held.fileno()],
                start_new_session=True,
                **account.as_agent(self._layout.home),
            )
            self._pid_file.write_text(str(shell.pid))

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._is_running():
                with suppress(ProcessLookupError):
                    os.killpg(int(self._pid_file.read_text()), number)
            deadline_s = time.monotonic() + _STOP_WITHIN_S
            while self._is_running() and time.monotonic() < deadline_s:
                time.sleep(0.05)
        if self._is_running():
            raise SetupError("the running agent does not stop, even when killed. Reboot the board.")

    def has_exited(self) -> bool:
        return _EXITED in self._log_file.read_text(errors="replace")

    def log(self) -> str:
        return self._log_file.read_text(errors="replace").partition(_EXITED)[0]

    def _is_running(self) -> bool:
        try:
            with self._pid_file.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
