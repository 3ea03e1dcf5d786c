"""Putting the coordinator together, inside its actor."""

import asyncio
import fcntl
import gc
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchfarm.rpc.coordinator_pb2_grpc import add_ArchiveServicer_to_server, add_CoordinatorServicer_to_server
from benchfarm.scheduler.archive_service import ArchiveService, GuardedArtifacts
from benchfarm.scheduler.callers import Gate
from benchfarm.scheduler.farm import Farm
from benchfarm.scheduler.housekeeping import Housekeeper
from benchfarm.scheduler.presence import LOG_FORMAT, Presence, Settings, locked
from benchfarm.scheduler.run_queue import RunQueue
from benchfarm.scheduler.service import CoordinatorService
from benchfarm.spec.errors import FarmError
from benchfarm_agent.files import write_whole
from benchfarm_agent.rpc.artifacts_pb2_grpc import add_ArtifactsServicer_to_server
from benchfarm_agent.rpc.transport import SERVER_OPTIONS


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._presence = Presence(settings.home)
        self._restored = asyncio.Event()

    async def queue(self) -> RunQueue:
        await self._restored.wait()
        return self._queue

    async def serve(self) -> None:
        self._tune_process()
        with await asyncio.to_thread(locked, self._presence.serving, fcntl.LOCK_EX):
            farm = Farm(self._settings)
            farm.follow_roster()
            queue = self._queue = RunQueue(farm)
            housekeeper, gate = Housekeeper(farm, queue), Gate(farm.enrolments)
            server = grpc.aio.server(ThreadPoolExecutor(32), options=SERVER_OPTIONS)
            add_CoordinatorServicer_to_server(CoordinatorService(farm, queue, housekeeper, gate), server)
            add_ArchiveServicer_to_server(ArchiveService(farm, gate), server)
            add_ArtifactsServicer_to_server(GuardedArtifacts(farm.cache, farm.lock, gate), server)
            port = server.add_secure_port("127.0.0.1:0", farm.credentials.for_server())
            if listen := self._settings.listen:
                try:
                    server.add_secure_port(listen, farm.credentials.for_server())
                except RuntimeError:
                    raise FarmError(f"cannot listen on {listen}: it is taken, or not this machine's") from None
            queue.restore()
            self._restored.set()
            await server.start()
            write_whole(self._presence.address, f"127.0.0.1:{port}".encode())
            await housekeeper.keep()

    def _tune_process(self) -> None:
        handler, logger = logging.FileHandler(self._presence.log), logging.getLogger("benchfarm")
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        # A device idles for as long as a judging thread keeps the event loop from the interpreter's lock.
        sys.setswitchinterval(0.0005)
        # A large run is millions of objects with no cycles, which the collector would walk again and again.
        gc.freeze()
        gc.set_threshold(200_000, 100)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
