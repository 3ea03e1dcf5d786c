"""Keeping the event loop's heavy work away from a measurement on this machine."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchfarm_agent.service.artifact_service import LIGHT_BYTES
from benchfarm_agent.service.host_lock import HostLock


@asynccontextmanager
async def quietly(lock: HostLock | None, size_bytes: int) -> AsyncIterator[None]:
    """Holds the lock shared, if the work is on so many bytes that it would show."""
    loop, held, done = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def hold(lock: HostLock) -> None:
        with lock.hold(exclusive=False):
            loop.call_soon_threadsafe(held.set)
            done.wait()

    try:
        if lock and size_bytes > LIGHT_BYTES:
            threading.Thread(target=hold, args=[lock], daemon=True).start()
            await held.wait()
        yield
    finally:
        done.set()
