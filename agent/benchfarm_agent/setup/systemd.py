"""The agent as a systemd unit: the system's when root installs it, else the user's."""

from __future__ import annotations

import os
from contextlib import suppress

from benchfarm_agent.setup import survey
from benchfarm_agent.setup.commands import attempt, run
from benchfarm_agent.setup.layout import Layout


class Unit:
    def __init__(self, layout: Layout) -> None:
        self.kind = "system unit" if layout.is_system else "user unit"
        self._layout = layout
        self._name = f"benchfarm-agent@{layout.port}.service"
        self._file = layout.units / "benchfarm-agent@.service"
        self._we_set_linger = layout.base / "set-linger"
        self._systemctl = ["systemctl"] if layout.is_system else ["systemctl", "--user"]
        if not layout.is_system:
            os.environ.setdefault("XDG_RUNTIME_DIR", f"/run/user/{os.geteuid()}")

    def make_possible(self) -> bool:
        """Whether a unit would outlive this login, and start at boot."""
        if not survey.has_systemd() or self._layout.is_system:
            return survey.has_systemd()
        if not survey.lingers() and attempt("loginctl", "--no-ask-password", "enable-linger", os.geteuid())[0]:
            self._we_set_linger.touch()
        return survey.lingers() and attempt(*self._systemctl, "show-environment")[0]

    def start(self) -> None:
        source = "system.service" if self._layout.is_system else "user.service"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_bytes((self._layout.current / "agent/benchfarm_agent/setup" / source).read_bytes())
        run(*self._systemctl, "daemon-reload")
        run(*self._systemctl, "enable", "--now", self._name)

    def stop(self) -> None:
        if survey.has_systemd() and self._file.exists():
            run(*self._systemctl, "stop", self._name)

    def has_exited(self) -> bool:
        return run(*self._systemctl, "show", "--property=SubState", "--value", self._name) != "running"

    def log(self) -> str:
        unit = "--unit" if self._layout.is_system else "--user-unit"
        said = attempt("journalctl", unit, self._name, "--lines=20", "--output=cat", "--no-pager", "--quiet")[1]
        return "\n".join(line for line in said.splitlines() if self._name not in line)

    def remove(self) -> None:
        if survey.has_systemd() and self._file.exists():
            run(*self._systemctl, "disable", self._name)
            attempt(*self._systemctl, "reset-failed", self._name)
        if self._layout.others():
            return
        with suppress(FileNotFoundError):
            self._file.unlink()
            attempt(*self._systemctl, "daemon-reload")
        if self._we_set_linger.exists():
            attempt("loginctl", "--no-ask-password", "disable-linger", os.geteuid())
