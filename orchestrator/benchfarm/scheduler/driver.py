"""Driving one device: one round at a time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from benchfarm.fleet.agent_client import AgentClient, Collected
from benchfarm.fleet.devices import describe_device
from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.events import WAITING_FOR_HOST
from benchfarm.spec.inventory import DeviceSpec
from benchfarm.store.database import Store
from benchfarm_agent.rpc.agent_pb2 import Report, Round
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.host_lock import HostLock

Tell = Callable[[str], None]
T = TypeVar("T")


class DeviceDriver:
    def __init__(self, name: str, spec: DeviceSpec, agent: AgentClient, cache: ArtifactCache) -> None:
        self.name = name
        self.spec = spec
        self._agent = agent
        self._cache = cache
        self._turn = asyncio.Lock()  # First come, first served: runs that share the device alternate round by round.

    async def describe(self) -> Device:
        return describe_device(self.name, self.spec, await self._agent.describe(self.spec.env))

    async def run(self, round_: Round, commit: Callable[[Report], None], activity: str, tell: Tell) -> Report:
        """The agent keeps the round until `commit` has stored its report."""
        if self._turn.locked():
            tell(f"waiting for {self.name}, which another run is using")
        waiting_text = f"waiting for another benchmark on the machine of {self.name}"
        async with self._turn:
            try:
                collected = await self._agent.run(round_, lambda waiting: tell(waiting_text if waiting else activity))
            except asyncio.CancelledError:
                await asyncio.shield(self._agent.forget(round_.id))
                raise
            await asyncio.to_thread(lambda: commit(self._with_outputs(collected)))
            await self._agent.forget(round_.id)
        return collected.report

    def _with_outputs(self, collected: Collected) -> Report:
        for index, observation in enumerate(collected.report.observations):
            if index in collected.outputs:
                observation.outputs_sha256 = self._cache.add(collected.outputs[index])
        return collected.report


@dataclass(frozen=True)
class Farm:
    """What a coordinator works with."""

    store: Store
    cache: ArtifactCache
    lock: HostLock
    drivers: dict[str, DeviceDriver]

    async def compute(self, work: Callable[[], T], tell: Tell) -> T:
        """Work that is heavy enough to disturb a measurement on this machine."""
        loop = asyncio.get_running_loop()

        def on_wait() -> None:
            loop.call_soon_threadsafe(tell, WAITING_FOR_HOST)

        def locked() -> T:
            with self.lock.hold(exclusive=False, on_wait=on_wait):
                return work()

        return await asyncio.to_thread(locked)
