"""Who is calling the coordinator, and how its failures reach them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from benchfarm.fleet.enrolments import Enrolments
from benchfarm.fleet.identities import OWNER
from benchfarm.spec.errors import BadInput, FarmError, MissingFile, Overdue, Refused, Taken
from benchfarm_agent import __version__

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class Caller:
    user: str
    is_owner: bool  # Has FARM_HOME, and so everything.

    def require_owner(self, what: str) -> None:
        if not self.is_owner:
            raise BadInput(f"only the farm's owner may {what}", "Run this on the coordinator's machine.")

    def require_own(self, user: str, what: str) -> None:
        if not self.is_owner and user != self.user:
            raise BadInput(f"{what} belongs to {user}", "Ask them, or the farm's owner.")


class Gate:
    def __init__(self, enrolments: Enrolments) -> None:
        self._enrolments = enrolments

    def identify(self, context: Any) -> Caller:
        """TLS has shown that this farm issued the certificate. It may have been revoked since."""
        name = next(iter(context.peer_identities() or [b""])).decode()
        metadata = dict(context.invocation_metadata())
        is_owner = name == OWNER.name
        user = metadata.get("user-bin", b"owner").decode() if is_owner else self._enrolments.user_of(name)
        if user is None:
            raise Refused("these credentials have been revoked. The farm's owner can enrol you again.")
        if (version := metadata.get("version", "unknown")) != __version__:
            mend = "Run `farm down`, then `farm up`" if is_owner else f"Install benchfarm {__version__} here"
            raise Refused(f"this benchfarm is version {version}, and the coordinator {__version__}. {mend}.")
        return Caller(user, is_owner)

    @asynccontextmanager
    async def admit(self, context: Context) -> AsyncIterator[Caller]:
        """Every call runs inside this."""
        try:
            yield self.identify(context)
        except BadInput as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _fitting(error))
        except (FarmError, OSError) as error:
            await context.abort(_CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION), _fitting(error))


_CODES: dict[type, grpc.StatusCode] = {
    Refused: grpc.StatusCode.PERMISSION_DENIED,
    MissingFile: grpc.StatusCode.DATA_LOSS,
    Taken: grpc.StatusCode.ABORTED,
    Overdue: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def _fitting(error: Exception) -> str:
    return str(error).encode(errors="replace")[:2500].decode(errors="ignore")  # It travels as a header.
