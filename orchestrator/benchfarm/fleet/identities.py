"""Who is who in the farm's certificates."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from benchfarm_agent.rpc.transport import COORDINATOR_NAME, Credentials


@dataclass(frozen=True)
class Identity:
    name: str
    serves: bool
    calls: bool

    def folder(self, keys: Path) -> Path:
        return keys / self.name

    def credentials(self, keys: Path) -> Credentials:
        return Credentials.read(self.folder(keys))


COORDINATOR = Identity(COORDINATOR_NAME, serves=True, calls=True)
OWNER = Identity("owner.user.benchfarm", serves=False, calls=True)


def agent_identity(device: str) -> Identity:
    """An agent's certificate cannot open a connection, so a stolen board commands nothing."""
    # Devices may be called anything, and certificates hold only host names.
    return Identity(f"{hashlib.sha256(device.encode()).hexdigest()[:16]}.agent.benchfarm", serves=True, calls=False)
