"""The coordinator as Ray sees it. It keeps nothing that the store does not have, so Ray may restart it at any time."""

from benchfarm.scheduler.presence import Settings


class Coordinator:
    def __init__(self, settings: Settings) -> None:
        # Here, so that only the actor's process loads it, and does so while the host lock is still held.
        from benchfarm.scheduler.server import Server

        self._server = Server(settings)

    async def serve(self) -> None:
        await self._server.serve()

    async def has_detached_runs(self) -> bool:
        """Asked once the last client has gone. Its run is given the time to free its devices."""
        queue = await self._server.queue()
        await queue.until_empty(of_detached=False)
        return bool(queue.runs)

    async def until_idle(self) -> None:
        await (await self._server.queue()).until_empty(of_detached=True)
