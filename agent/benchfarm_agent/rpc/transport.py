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
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),  # Allows the clients' keepalive.
)


def channel_options(server_name: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.ssl_target_name_override", server_name),  # Certificates name roles, not addresses.
        ("grpc.enable_http_proxy", 0),
        # Together these notice a frozen peer in 10 s, also on a stream that is quiet for minutes.
        ("grpc.keepalive_time_ms", 5000),
        ("grpc.keepalive_timeout_ms", 5000),
        ("grpc.http2.ping_timeout_ms", 5000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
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
