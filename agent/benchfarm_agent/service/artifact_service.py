"""Both ends of a file transfer."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ContextManager, Iterator

import grpc
from google.protobuf.empty_pb2 import Empty

from benchfarm_agent.rpc.artifacts_pb2 import Chunk, Digests
from benchfarm_agent.rpc.artifacts_pb2_grpc import ArtifactsServicer
from benchfarm_agent.rpc.chunks import file_chunks
from benchfarm_agent.service.artifact_cache import ArtifactCache, DigestMismatch
from benchfarm_agent.service.host_lock import HostLock

LIGHT_BYTES = 1 << 20  # Storing this costs less than the call that brings it, so it waits for no measurement.


def upload_chunks(sha256: str, path: Path) -> Iterator[Chunk]:
    yield Chunk(sha256=sha256, size_bytes=path.stat().st_size)
    for data in file_chunks(path):
        yield Chunk(data=data)


class ArtifactService(ArtifactsServicer):
    def __init__(self, cache: ArtifactCache, lock: HostLock) -> None:
        self._cache = cache
        self._lock = lock

    def FindMissing(self, request: Digests, context: grpc.ServicerContext) -> Digests:
        try:
            unread = (sha256 for sha256 in request.sha256 if not self._cache.is_verified(sha256))
            unread_bytes = sum(map(self._cache.file_bytes, unread))
        except DigestMismatch as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            return Digests()  # On an asyncio server, abort returns.
        with self._quietly(unread_bytes):
            return Digests(sha256=[sha256 for sha256 in request.sha256 if sha256 not in self._cache])

    def Upload(self, request_iterator: Iterator[Chunk], context: grpc.ServicerContext) -> Empty:
        first = next(request_iterator)
        try:
            with self._quietly(first.size_bytes):
                self._cache.add(_content(first, request_iterator), first.sha256, first.size_bytes)
        except DigestMismatch as error:
            context.abort(grpc.StatusCode.DATA_LOSS, f"a file changed after it was read: {error}")
        except OSError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"cannot store a file: {error.strerror}")
        return Empty()

    def _quietly(self, size_bytes: int) -> ContextManager[Any]:
        return self._lock.hold(exclusive=False) if size_bytes > LIGHT_BYTES else nullcontext()


def _content(first: Chunk, rest: Iterator[Chunk]) -> Iterator[bytes]:
    left_bytes = first.size_bytes
    for chunk in chain([first], rest):
        data = chunk.data
        left_bytes -= len(data)
        if left_bytes < 0:
            raise DigestMismatch(f"it is longer than {first.size_bytes} bytes")
        yield data
