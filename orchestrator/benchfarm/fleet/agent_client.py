"""The coordinator's connection to one agent."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from benchfarm.fleet.identities import LOCAL_AGENT
from benchfarm.spec.errors import FarmError
from benchfarm_agent.rpc import agent_pb2_grpc, artifacts_pb2_grpc
from benchfarm_agent.rpc.agent_pb2 import Capabilities, DescribeRequest, Report, Round, RoundId
from benchfarm_agent.rpc.artifacts_pb2 import Digests
from benchfarm_agent.rpc.transport import Credentials, channel_options
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.artifact_service import upload_chunks
from benchfarm_agent.service.round_runner import needed_files

if TYPE_CHECKING:
    from benchfarm_agent.rpc.agent_pb2_grpc import AgentAsyncStub
    from benchfarm_agent.rpc.artifacts_pb2_grpc import ArtifactsAsyncStub

import grpc

_RETURN_WITHIN_S = 30
_ATTEMPTS = 3
_PAUSE_S = 1


class DeviceFault(Exception):
    """The infrastructure failed, more often than is worth another try."""


@dataclass(frozen=True)
class Collected:
    report: Report
    outputs: dict[int, list[bytes]]  # The pieces of each tensor file, by its observation's index.


class AgentClient:
    def __init__(self, device: str, address: str, credentials: Credentials, cache: ArtifactCache) -> None:
        self._device = device
        self._cache = cache
        options = channel_options(LOCAL_AGENT.name)
        self._channel = grpc.aio.secure_channel(address, credentials.for_client(), options)
        self._agent = cast("AgentAsyncStub", agent_pb2_grpc.AgentStub(self._channel))
        self._artifacts = cast("ArtifactsAsyncStub", artifacts_pb2_grpc.ArtifactsStub(self._channel))

    async def describe(self, worker_env: dict[str, str]) -> Capabilities:
        try:
            await self._connected()
            return await self._agent.Describe(DescribeRequest(worker_env=worker_env))
        except (DeviceFault, grpc.aio.AioRpcError) as error:
            raise FarmError(f'the agent of "{self._device}" does not answer') from error

    async def run(self, round_: Round, on_waiting: Callable[[bool], None]) -> Collected:
        """The round's id makes a retry safe: what the agent finished is collected, not run again."""
        for _ in range(_ATTEMPTS):
            try:
                await self._connected()
                await self._send_files(round_)
                return await self._collect(round_, on_waiting)
            except grpc.aio.AioRpcError as error:
                reason = error.details()
                # A call can fail before its channel has noticed, which would then still pass for ready.
                await asyncio.sleep(_PAUSE_S)
        raise DeviceFault(
            f'the agent of "{self._device}" failed {_ATTEMPTS} times during this job, last with: {reason}'
        )

    async def forget(self, round_id: str) -> None:
        # An agent that cannot be told has lost the worker too, and drops uncollected rounds by itself.
        with suppress(grpc.aio.AioRpcError):
            await self._agent.ForgetRound(RoundId(id=round_id), timeout=_RETURN_WITHIN_S)

    async def _connected(self) -> None:
        try:
            await asyncio.wait_for(self._channel.channel_ready(), _RETURN_WITHIN_S)
        except asyncio.TimeoutError:
            raise DeviceFault(f'the agent of "{self._device}" did not answer for {_RETURN_WITHIN_S} s') from None

    async def _send_files(self, round_: Round) -> None:
        for sha256 in (await self._artifacts.FindMissing(Digests(sha256=needed_files(round_)))).sha256:
            if sha256 not in self._cache:
                raise FarmError(f"{self._cache.path(sha256)} is gone from the cache; submit the sweep again")
            await self._artifacts.Upload(upload_chunks(sha256, self._cache.path(sha256)))

    async def _collect(self, round_: Round, on_waiting: Callable[[bool], None]) -> Collected:
        files: dict[str, list[bytes]] = defaultdict(list)
        async for event in self._agent.RunRound(round_):
            if event.HasField("part"):
                files[event.part.name].append(event.part.data)
            else:
                on_waiting(event.waiting)
        report = Report.FromString(b"".join(files.pop("report")))
        return Collected(report, {int(name.removeprefix("outputs-")): parts for name, parts in files.items()})
