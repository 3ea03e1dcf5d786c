"""gRPC settings and mutual TLS, the same on agents, the coordinator and clients."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import grpc

from benchfarm_agent.files import write_whole

COORDINATOR_NAME = "coordinator.benchfarm"
_FILES = ("ca.pem", "cert.pem", "key.pem")

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Else two servers share one port silently.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # These two allow the clients' keepalive.
    ("grpc.keepalive_permit_without_calls", 1),
    # A fixed window. The adaptive one grows while a slow disk keeps us from reading, and a board's memory with it.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 1 << 20),
    # A caller that vanishes gives up its run, or its half of a transfer, within 30 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def channel_options(server_name: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.ssl_target_name_override", server_name),  # Certificates name roles, not addresses.
        ("grpc.enable_http_proxy", 0),
        # Together these notice a frozen peer in 9 s, also on a connection that is quiet for days.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.client_idle_timeout_ms", 2**31 - 1),
        ("grpc.keepalive_time_ms", 3000),
        ("grpc.keepalive_timeout_ms", 6000),
        ("grpc.http2.ping_timeout_ms", 6000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.min_reconnect_backoff_ms", 6000),  # Despite its name, the time that one attempt to connect may take.
        ("grpc.dns_min_time_between_resolutions_ms", 5000),
        ("grpc.use_local_subchannel_pool", 1),  # A new channel makes a new connection.
    ]


@dataclass(frozen=True)
class Credentials:
    authority_pem: bytes
    certificate_pem: bytes
    key_pem: bytes

    @classmethod
    def read(cls, folder: Path) -> Credentials:
        return cls(*((folder / name).read_bytes() for name in _FILES))

    def files(self) -> dict[str, bytes]:
        return dict(zip(_FILES, astuple(self)))

    def write(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in self.files().items():
            write_whole(folder / name, content)

    def for_server(self) -> grpc.ServerCredentials:
        pairs = [(self.key_pem, self.certificate_pem)]
        return grpc.ssl_server_credentials(pairs, self.authority_pem, require_client_auth=True)

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority_pem, self.key_pem, self.certificate_pem)
