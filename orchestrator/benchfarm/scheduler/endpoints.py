"""Finding the coordinator: the one of this FARM_HOME, or the one at FARM_ADDRESS."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import grpc

from benchfarm.fleet.identities import COORDINATOR, OWNER
from benchfarm.home import Home
from benchfarm.scheduler.presence import Presence
from benchfarm.scheduler.waiting import Waiting
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.inventory import split_address
from benchfarm_agent.rpc.transport import Credentials, channel_options

RETURNS_WITHIN_S = 120
_POLL_S = 0.02
_CAUSES = {
    "unknown name": "its name does not resolve. Check FARM_ADDRESS.",
    "unreachable": "nothing answers there. Check FARM_ADDRESS, the network and any firewall.",
    "refused": "nothing listens there. Check FARM_ADDRESS, and that `farm up --listen` is running.",
    "frozen": "it accepts connections and then says nothing.",
    "not ours": "it is not the farm that FARM_CREDENTIALS is for.",
    "other name": "that is an agent. Use the port of `farm up --listen`.",
    "lapsed": "its certificate seems to have lapsed. Check this machine's clock.",
    "answers": "it hangs up on these credentials. Ask the farm's owner for new ones.",
}


class Endpoint(Protocol):
    first_answer_within_s: float

    def connect(self) -> grpc.Channel: ...

    def explain(self, details: str) -> str:
        """Why it does not answer."""

    def before_heavy_call(self) -> None: ...


class LocalEndpoint(Endpoint):
    first_answer_within_s: float = RETURNS_WITHIN_S

    def __init__(self, home: Home, waiting: Waiting) -> None:
        self._home = home
        self._waiting = waiting
        self._presence = Presence(home)

    def connect(self) -> grpc.Channel:
        deadline_s = time.monotonic() + RETURNS_WITHIN_S
        while self._presence.is_alive():
            with suppress(FileNotFoundError):
                address = self._presence.address.read_text()
                return _channel(address, Credentials.read(self._home.folder("keys") / OWNER.name))
            # The coordinator does not start while another farm is timing, and that wait is not its fault.
            deadline_s += self._waiting.for_host()
            if time.monotonic() > deadline_s:
                raise FarmError(f"the coordinator did not start in {RETURNS_WITHIN_S} s; see {self._presence.log}")
            time.sleep(_POLL_S)
        last_line = "".join(self._presence.log.read_text(errors="replace").strip().splitlines()[-1:])
        reason = f": {last_line.partition('Error: ')[2]}" if "Error: " in last_line else ""
        raise FarmError(f"the coordinator has stopped{reason}\n  Its log is {self._presence.log}")

    def explain(self, details: str) -> str:
        return f"the coordinator does not answer: {details}\n  Its log is {self._presence.log}"

    def before_heavy_call(self) -> None:
        self._waiting.for_host()  # The coordinator would wait too, but could not say so.


class RemoteEndpoint(Endpoint):
    first_answer_within_s: float = 3

    def __init__(self) -> None:
        from benchfarm.fleet.user_file import ENROLL, UserFile

        self.address, setting = (os.environ.get(name, "").strip() for name in ("FARM_ADDRESS", "FARM_CREDENTIALS"))
        split_address(self.address, "FARM_ADDRESS")
        if not setting:
            raise BadInput("FARM_ADDRESS is set, and FARM_CREDENTIALS is not", f"Set it to your file. {ENROLL}")
        self._file = UserFile.read(setting)

    def connect(self) -> grpc.Channel:
        return _channel(self.address, self._file.credentials)

    def explain(self, details: str) -> str:
        from benchfarm.fleet.knocking import knock

        outcome = asyncio.run(knock(self.address, COORDINATOR.name, self._file.credentials))
        return f"cannot reach the coordinator at {self.address}: {_CAUSES[outcome]}"

    def before_heavy_call(self) -> None:
        pass

    def renew_if_due(self, renew: Callable[[], bytes], notify: Callable[[str], None]) -> None:
        from benchfarm.fleet.certificates import is_due, lapses_at

        file = self._file
        if is_due(file.credentials.certificate_pem):
            date = f"{lapses_at(file.credentials.certificate_pem):%Y-%m-%d}"
            with suppress(OSError):
                if file.path and os.access(file.path, os.W_OK):
                    replace(file, credentials=replace(file.credentials, certificate_pem=renew())).write()
                    notify(
                        f"renewed the certificate in {file.path}; copies of that file, CI secrets too, lapse on {date}"
                    )
                    return
            notify(f"FARM_CREDENTIALS lapses on {date}; any command renews it, once it is a file that can be written")


def _channel(address: str, credentials: Credentials) -> grpc.Channel:
    # Reading a very large plan keeps a coordinator from answering pings, and that is no reason to give it up.
    options = dict(channel_options(COORDINATOR.name)) | {
        "grpc.keepalive_timeout_ms": 30_000,
        "grpc.http2.ping_timeout_ms": 30_000,
    }
    return grpc.secure_channel(f"dns:///{address}", credentials.for_client(), list(options.items()))
