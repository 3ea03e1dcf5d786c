"""Calling the coordinator. Every call may be repeated, so the client rides out a restart of the actor."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty

from benchfarm.fleet.identities import COORDINATOR, OWNER
from benchfarm.home import Home
from benchfarm.rpc.coordinator_pb2 import Device, Progress, RunId
from benchfarm.rpc.coordinator_pb2_grpc import CoordinatorStub
from benchfarm.scheduler.documents import json_parts
from benchfarm.scheduler.presence import Presence
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.events import WAITING_FOR_HOST
from benchfarm.spec.job import RunPlan
from benchfarm.spec.result import RunDocument
from benchfarm_agent.rpc.artifacts_pb2 import Digests
from benchfarm_agent.rpc.artifacts_pb2_grpc import ArtifactsStub
from benchfarm_agent.rpc.transport import Credentials, channel_options
from benchfarm_agent.service.artifact_service import upload_chunks
from benchfarm_agent.service.host_lock import HostLock, default_lock_path

T = TypeVar("T")
_ANSWER_WITHIN_S = 120
_POLL_S = 0.02
_DIGESTS_PER_CALL = 10_000


class CoordinatorClient:
    def __init__(self, home: Home, notify: Callable[[str], None]) -> None:
        self._home = home
        self._notify = notify
        self._presence = Presence(home)
        self._lock = HostLock(default_lock_path())
        self._channel: grpc.Channel | None = None
        self._failing_since_s: float | None = None

    def close(self) -> None:
        """This also stops a run that this client is executing."""
        if self._channel:
            self._channel.close()
            self._channel = None

    def list_devices(self) -> list[Device]:
        return self._call(lambda channel: list(CoordinatorStub(channel).ListDevices(Empty())))

    def upload(self, files: dict[str, Path]) -> None:
        def send(channel: grpc.Channel) -> None:
            artifacts, digests = ArtifactsStub(channel), list(files)
            for start in range(0, len(digests), _DIGESTS_PER_CALL):
                for sha256 in artifacts.FindMissing(Digests(sha256=digests[start : start + _DIGESTS_PER_CALL])).sha256:
                    # The coordinator would wait for the lock too, but could not say so.
                    with self._lock.hold(exclusive=False, on_wait=lambda: self._notify(WAITING_FOR_HOST)):
                        pass
                    artifacts.Upload(upload_chunks(sha256, files[sha256]))

        self._call(send)

    def submit(self, plan: RunPlan) -> None:
        self._call(lambda channel: CoordinatorStub(channel).Submit(json_parts(plan)))

    def retry_failed(self, run_id: str) -> None:
        self._call(lambda channel: CoordinatorStub(channel).RetryFailed(RunId(id=run_id)))

    def execute(self, run_id: str, on_progress: Callable[[Progress], None]) -> None:
        def follow(channel: grpc.Channel) -> None:
            for progress in CoordinatorStub(channel).Execute(RunId(id=run_id)):
                self._failing_since_s = None
                on_progress(progress)

        self._call(follow)

    def get_run(self, run_id: str) -> RunDocument:
        parts = self._call(lambda channel: list(CoordinatorStub(channel).GetRun(RunId(id=run_id))))
        return RunDocument.model_validate_json(b"".join(part.data for part in parts))

    def _call(self, call: Callable[[grpc.Channel], T]) -> T:
        self._failing_since_s = None
        while True:
            try:
                return call(self._channel or self._connect())
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise BadInput(str(error.details())) from None
                self._failing_since_s = self._failing_since_s or time.monotonic()
                gave_up = time.monotonic() - self._failing_since_s > _ANSWER_WITHIN_S
                if error.code() != grpc.StatusCode.UNAVAILABLE or gave_up:
                    raise FarmError(str(error.details())) from None
                self.close()
                time.sleep(0.2)

    def _connect(self) -> grpc.Channel:
        deadline_s = time.monotonic() + _ANSWER_WITHIN_S

        def on_wait() -> None:
            nonlocal deadline_s
            deadline_s = 0
            self._notify(WAITING_FOR_HOST)

        while self._presence.is_alive():
            with suppress(FileNotFoundError):
                address = self._presence.address.read_text()
                credentials = Credentials.read(self._home.folder("keys") / OWNER.name).for_client()
                self._channel = grpc.secure_channel(address, credentials, channel_options(COORDINATOR.name))
                return self._channel
            # The coordinator does not start while another farm is timing, and that wait is not its fault.
            with self._lock.hold(exclusive=False, on_wait=on_wait):
                deadline_s = deadline_s or time.monotonic() + _ANSWER_WITHIN_S
            if time.monotonic() > deadline_s:
                raise FarmError(f"the coordinator did not start in {_ANSWER_WITHIN_S} s; see {self._presence.log}")
            time.sleep(_POLL_S)
        last_line = "".join(self._presence.log.read_text(errors="replace").strip().splitlines()[-1:])
        reason = f": {last_line}" if "Error" in last_line else ""
        raise FarmError(f"the coordinator has stopped{reason}\n  Its log is {self._presence.log}")
