"""The agent's gRPC server."""

from __future__ import annotations

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import grpc
from google.protobuf.empty_pb2 import Empty

from benchfarm_agent.rpc.agent_pb2 import Capabilities, DescribeRequest, Round, RoundEvent, RoundId
from benchfarm_agent.rpc.agent_pb2_grpc import AgentServicer, add_AgentServicer_to_server
from benchfarm_agent.rpc.artifacts_pb2_grpc import add_ArtifactsServicer_to_server
from benchfarm_agent.rpc.transport import COORDINATOR_NAME, SERVER_OPTIONS, Credentials
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.artifact_service import ArtifactService
from benchfarm_agent.service.capabilities import Environments
from benchfarm_agent.service.descendants import adopt_orphans
from benchfarm_agent.service.host_lock import HostLock
from benchfarm_agent.service.journal import Journal, RoundLost


class AgentService(AgentServicer):
    def __init__(self, environments: Environments, journal: Journal, lock: HostLock) -> None:
        self._environments = environments
        self._journal = journal
        self._lock = lock

    def Describe(self, request: DescribeRequest, context: grpc.ServicerContext) -> Capabilities:
        probing = self._environments.needs_probing(request.worker_env)
        with self._lock.hold(exclusive=False) if probing else nullcontext():
            return self._environments.describe(request.worker_env)

    def RunRound(self, request: Round, context: grpc.ServicerContext) -> Iterator[RoundEvent]:
        try:
            yield from self._journal.follow(request)
        except RoundLost as error:
            context.abort(grpc.StatusCode.ABORTED, str(error))

    def ForgetRound(self, request: RoundId, context: grpc.ServicerContext) -> Empty:
        self._journal.forget(request.id)
        return Empty()


class CoordinatorOnly(grpc.ServerInterceptor):
    """TLS admits every client certificate of the farm, but users must go through the queue."""

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        kind = next(kind for kind in ("unary_unary", "unary_stream", "stream_unary") if getattr(handler, kind))

        def guarded(request: Any, context: grpc.ServicerContext) -> Any:
            if COORDINATOR_NAME.encode() not in (context.peer_identities() or ()):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "only the coordinator commands an agent")
            return getattr(handler, kind)(request, context)

        return handler._replace(**{kind: guarded})


def serve(
    credentials: Path, listen: str, state: Path, environments: Mapping[str, str], lock: HostLock, exit_with_stdin: bool
) -> None:
    """Serve until SIGTERM or SIGINT. The first line of output gives the address."""
    adopt_orphans()
    server = grpc.server(ThreadPoolExecutor(32), interceptors=[CoordinatorOnly()], options=SERVER_OPTIONS)
    try:
        port = server.add_secure_port(listen, Credentials.read(credentials).for_server())
    except RuntimeError as error:
        raise OSError(f"cannot listen on {listen}: the address is taken, or not one of this machine's") from error
    cache = ArtifactCache(state / "artifacts")
    known = Environments(environments)
    journal = Journal(state, known.pythons, cache, lock)
    add_AgentServicer_to_server(AgentService(known, journal, lock), server)
    add_ArtifactsServicer_to_server(ArtifactService(cache, lock), server)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.start()
        print(f"listening on {listen.rpartition(':')[0]}:{port}", flush=True)
        if exit_with_stdin:
            sys.stdin.buffer.read()
        else:
            threading.Event().wait()
    server.stop(grace=None)
    journal.stop()
