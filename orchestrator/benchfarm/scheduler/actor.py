"""The coordinator as Ray sees it. It keeps nothing that the store does not have, so Ray may restart it at any time."""

from functools import partial

from benchfarm.home import Home
from benchfarm.spec.inventory import Devices


class Coordinator:
    def __init__(self, home: Home, inventory: Devices, agent_addresses: dict[str, str]) -> None:
        # Here, so that only the actor's process loads it, and does so while the host lock is still held.
        from benchfarm.scheduler.service import serve

        self._serve = partial(serve, home, inventory, agent_addresses)

    async def serve(self) -> None:
        await self._serve()
