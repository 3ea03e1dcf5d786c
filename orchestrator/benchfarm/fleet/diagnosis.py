"""Asking one agent directly, with no coordinator."""

import asyncio
import threading
import time

from benchfarm.fleet.certificates import kept
from benchfarm.fleet.devices import agent_address
from benchfarm.fleet.enrolments import Enrolments
from benchfarm.fleet.findings import in_words
from benchfarm.fleet.identities import COORDINATOR
from benchfarm.fleet.link import AgentLink
from benchfarm.home import Home
from benchfarm.spec.errors import FarmError
from benchfarm.spec.inventory import DeviceSpec
from benchfarm_agent.rpc.agent_pb2 import Capabilities
from benchfarm_agent.rpc.transport import Credentials

_starting = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def await_agent(home: Home, name: str, spec: DeviceSpec, within_s: float) -> Capabilities:
    keys, address, deadline_s = home.folder("keys"), agent_address(spec), time.monotonic() + within_s

    async def wait() -> Capabilities:
        link = AgentLink(name, Enrolments(keys), Credentials.read(kept(keys, COORDINATOR)))
        link.configure(spec, address)
        keeping = asyncio.create_task(link.keep())
        try:
            await link.checked()
            while link.trouble and time.monotonic() < deadline_s:
                await link.checked()
            if link.trouble:
                await link.refresh(thorough=True)
            if link.trouble:
                raise FarmError(in_words(link.trouble))
            assert link.capabilities
            return link.capabilities
        finally:
            keeping.cancel()
            if link.agent:
                await link.agent.close()

    return asyncio.run_coroutine_threadsafe(wait(), _loop()).result()


def _loop() -> asyncio.AbstractEventLoop:
    """One for all threads: grpc.aio delivers events to loops that have since been closed."""
    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, daemon=True).start()
    return _loops[0]
