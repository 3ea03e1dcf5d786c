"""The users and agents that the farm admits. A certificate counts only while its enrolment is here."""

import hashlib
import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from benchfarm.fleet.identities import LIFETIME, Identity
from benchfarm_agent.rpc.transport import Credentials

Kind = Literal["agent", "user"]


class Enrolments:
    def __init__(self, keys: Path) -> None:
        self.keys = keys
        self._folder = keys / "enrolled"

    def credentials(self, kind: Kind, name: str) -> Credentials:
        """A new key and certificate. Earlier ones stay valid, unless the name was revoked in between."""
        from benchfarm.fleet.certificates import issue

        self._folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._folder, prefix="partial-") as file:
            json.dump({"name": name, "serial": secrets.token_hex(8)}, file)
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(file.name, self._folder / _slot(kind, name))
        identity = self.find(kind, name)
        assert identity
        return issue(self.keys, identity)

    def find(self, kind: Kind, name: str) -> Identity | None:
        record = self._read(_slot(kind, name))
        # An agent's certificate cannot open a connection, so a stolen board commands nothing.
        serves = kind == "agent"
        return Identity(f"{record['serial']}.{_slot(kind, name)}", serves, not serves, LIFETIME) if record else None

    def revoke(self, kind: Kind, name: str) -> bool:
        """Whether it was enrolled."""
        was_enrolled = self.find(kind, name) is not None
        (self._folder / _slot(kind, name)).unlink(missing_ok=True)
        return was_enrolled

    def names(self, kind: Kind) -> list[str]:
        return sorted(self._read(path.name)["name"] for path in self._folder.glob(f"*.{kind}.benchfarm"))

    def user_of(self, certificate_name: str) -> str | None:
        serial, _, slot = certificate_name.partition(".")
        record = self._read(slot) if slot.endswith(".user.benchfarm") else None
        return record["name"] if record and record["serial"] == serial else None

    def stamp(self) -> int | None:
        """Changes with every enrolment and revocation."""
        return self._folder.stat().st_mtime_ns if self._folder.exists() else None

    def _read(self, slot: str) -> Any:
        try:
            return json.loads((self._folder / slot).read_bytes())
        except FileNotFoundError:
            return None


def _slot(kind: Kind, name: str) -> str:
    # People and devices may be called anything, and certificates hold only host names.
    return f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:24]}.{kind}.benchfarm"
