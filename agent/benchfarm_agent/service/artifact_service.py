"""Both ends of a file transfer."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Iterator

import grpc
from google.protobuf.empty_pb2 import Empty

from benchfarm_agent.rpc.artifacts_pb2 import Chunk, Digests
from benchfarm_agent.rpc.artifacts_pb2_grpc import ArtifactsServicer
from benchfarm_agent.rpc.chunks import file_chunks
from benchfarm_agent.service.artifact_cache import ArtifactCache, DigestMismatch
from benchfarm_agent.service.host_lock import HostLock


def upload_chunks(sha256: str, path: Path) -> Iterator[Chunk]:
    yield Chunk(sha256=sha256)
    for data in file_chunks(path):
        yield Chunk(data=data)


class ArtifactService(ArtifactsServicer):
    def __init__(self, cache: ArtifactCache, lock: HostLock) -> None:
        self._cache = cache
        self._lock = lock

    def FindMissing(self, request: Digests, context: grpc.ServicerContext) -> Digests:
        return Digests(sha256=[sha256 for sha256 in request.sha256 if sha256 not in self._cache])

    def Upload(self, request_iterator: Iterator[Chunk], context: grpc.ServicerContext) -> Empty:
        first = next(request_iterator)
        try:
            with self._lock.hold(exclusive=False):
                self._cache.add((chunk.data for chunk in chain([first], request_iterator)), first.sha256)
        except DigestMismatch as error:
            context.abort(grpc.StatusCode.DATA_LOSS, f"a file changed after it was read: {error}")
        except OSError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"cannot store a file: {error}")
        return Empty()
