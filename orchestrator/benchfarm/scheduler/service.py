"""The coordinator's gRPC API."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from benchfarm.fleet.agent_client import AgentClient
from benchfarm.fleet.identities import COORDINATOR
from benchfarm.home import Home
from benchfarm.rpc.coordinator_pb2 import Device, JsonPart, Progress, RunId
from benchfarm.rpc.coordinator_pb2_grpc import CoordinatorServicer, add_CoordinatorServicer_to_server
from benchfarm.scheduler.documents import json_parts, run_document
from benchfarm.scheduler.driver import DeviceDriver, Farm
from benchfarm.scheduler.execution import execute
from benchfarm.scheduler.presence import Presence
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.inventory import Devices
from benchfarm.spec.job import RunPlan
from benchfarm.store.database import Store
from benchfarm_agent.rpc.artifacts_pb2_grpc import add_ArtifactsServicer_to_server
from benchfarm_agent.rpc.transport import SERVER_OPTIONS, Credentials
from benchfarm_agent.service.artifact_service import ArtifactService
from benchfarm_agent.service.host_lock import HostLock, default_lock_path

Context = grpc.aio.ServicerContext[Any, Any]
_RELEASE_WITHIN_S = 3


class CoordinatorService(CoordinatorServicer):
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._store = farm.store
        self._claims: dict[str, asyncio.Event] = {}

    async def ListDevices(self, request: Empty, context: Context) -> AsyncIterator[Device]:
        async with _explained(context):
            for device in await asyncio.gather(*(driver.describe() for driver in self._farm.drivers.values())):
                yield device

    async def Submit(self, request_iterator: AsyncIterator[JsonPart], context: Context) -> Empty:
        content = b"".join([part.data async for part in request_iterator])
        async with _explained(context):
            await asyncio.to_thread(lambda: self._store.add_run(RunPlan.model_validate_json(content)))
        return Empty()

    async def RetryFailed(self, request: RunId, context: Context) -> Empty:
        async with _explained(context), self._claim(request.id):
            await asyncio.to_thread(self._store.retry_failed, request.id)
        return Empty()

    async def Execute(self, request: RunId, context: Context) -> None:  # type: ignore[override]
        # It writes and does not yield, since gRPC leaves a cancelled generator's `finally` to the garbage collector.
        async with _explained(context), self._claim(request.id):
            events: asyncio.Queue[Progress | None] = asyncio.Queue()
            work = asyncio.create_task(execute(request.id, self._farm, events.put_nowait))
            work.add_done_callback(lambda _: events.put_nowait(None))
            try:
                while event := await events.get():
                    await context.write(event)
                work.result()
            finally:
                # A client that hangs up, by Ctrl-C or by dying, frees its devices.
                work.cancel()
                await asyncio.wait([work])

    async def GetRun(self, request: RunId, context: Context) -> AsyncIterator[JsonPart]:
        async with _explained(context):
            parts: Iterator[JsonPart] = await asyncio.to_thread(
                lambda: json_parts(run_document(self._store, request.id))
            )
        for part in parts:
            yield part

    @asynccontextmanager
    async def _claim(self, run_id: str) -> AsyncIterator[None]:
        while run_id in self._claims:
            try:  # Its last client may have hung up only just now.
                await asyncio.wait_for(self._claims[run_id].wait(), _RELEASE_WITHIN_S)
            except asyncio.TimeoutError:
                raise BadInput(f"run {run_id} is still running, for another command") from None
        self._claims[run_id] = asyncio.Event()
        try:
            yield
        finally:
            self._claims.pop(run_id).set()


@asynccontextmanager
async def _explained(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except BadInput as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except (FarmError, OSError) as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


async def serve(home: Home, inventory: Devices, agent_addresses: dict[str, str]) -> None:
    credentials = Credentials.read(home.folder("keys") / COORDINATOR.name)
    store, cache, lock = Store(home.database), home.artifacts, HostLock(default_lock_path())
    drivers = {
        name: DeviceDriver(name, spec, AgentClient(name, agent_addresses[name], credentials, cache), cache)
        for name, spec in inventory.items()
    }
    server = grpc.aio.server(ThreadPoolExecutor(16), options=SERVER_OPTIONS)
    add_CoordinatorServicer_to_server(CoordinatorService(Farm(store, cache, lock, drivers)), server)
    add_ArtifactsServicer_to_server(ArtifactService(cache, lock), server)
    port = server.add_secure_port("127.0.0.1:0", credentials.for_server())
    await server.start()
    Presence(home).publish(f"127.0.0.1:{port}")
    await server.wait_for_termination()
