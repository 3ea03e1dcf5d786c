"""The one file that lets a user's machine call the coordinator."""

import json
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from benchfarm.fleet import certificates
from benchfarm.spec.errors import BadInput
from benchfarm_agent.files import write_whole
from benchfarm_agent.rpc.transport import Credentials

ENROLL = "On the coordinator's machine, `farm user enroll NAME --out FILE` makes one."


@dataclass(frozen=True)
class UserFile:
    credentials: Credentials
    path: Path | None  # None if it was given as text.

    @classmethod
    def read(cls, setting: str) -> "UserFile":
        """`setting` is the file's path or its content. No error repeats it, since it may be the secret itself."""
        path = None if setting.lstrip().startswith("{") else Path(setting).expanduser()
        try:
            fields = json.loads(path.read_bytes() if path else setting)
            credentials = Credentials(*(fields[name].encode() for name in ("ca.pem", "cert.pem", "key.pem")))
            lapses_at = certificates.lapses_at(credentials.certificate_pem)
        except OSError as error:
            raise BadInput(f"cannot read the file that FARM_CREDENTIALS names: {error.strerror}", ENROLL) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BadInput("FARM_CREDENTIALS is not a whole credentials file", ENROLL) from None
        if lapses_at < datetime.now(timezone.utc):
            raise BadInput(f"the certificate in FARM_CREDENTIALS lapsed on {lapses_at:%Y-%m-%d}", ENROLL)
        return cls(credentials, path)

    def write(self) -> None:
        assert self.path
        # One line, which survives being pasted into a CI system's secrets.
        line = json.dumps({name: pem.decode() for name, pem in self.credentials.files().items()})
        write_whole(self.path.resolve(), f"{line}\n".encode())
