"""Who is who in the farm's certificates."""

from dataclasses import dataclass
from datetime import timedelta

from benchfarm_agent.rpc.transport import COORDINATOR_NAME


@dataclass(frozen=True)
class Identity:
    name: str
    serves: bool
    calls: bool
    lifetime: timedelta | None = None


# These never lapse. Their keys lie beside the authority's, and boards check them against clocks that are years off.
COORDINATOR = Identity(COORDINATOR_NAME, serves=True, calls=True)
OWNER = Identity("owner.benchfarm", serves=False, calls=True)
LOCAL_AGENT = Identity("local.benchfarm", serves=True, calls=False)

LIFETIME = timedelta(days=730)
RENEW_WITH_LEFT = LIFETIME / 2
