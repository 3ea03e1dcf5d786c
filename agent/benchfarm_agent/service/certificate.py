"""The agent's certificate, which the coordinator renews while the agent serves."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import grpc

from benchfarm_agent.files import write_whole
from benchfarm_agent.rpc.transport import Credentials


class ServedCertificate:
    def __init__(self, credentials: Credentials, state: Path) -> None:
        self._enrolled = credentials
        # The credentials' own folder may be read-only. The name keeps a renewal from outliving a new enrolment.
        self._renewal = state / f"renewed-{hashlib.sha256(credentials.certificate_pem).hexdigest()[:16]}.pem"
        self.pem = self._renewal.read_bytes() if self._renewal.exists() else credentials.certificate_pem
        self._served_pem = credentials.certificate_pem

    def renew(self, pem: bytes) -> None:
        write_whole(self._renewal, pem)
        self.pem = pem

    def for_server(self) -> grpc.ServerCredentials:
        def changed() -> Any:
            if self._served_pem == self.pem:
                return None
            self._served_pem = self.pem
            return self._configuration(self.pem)

        # gRPC keeps the first one if a later one is unusable.
        first = self._configuration(self._enrolled.certificate_pem)
        return grpc.dynamic_ssl_server_credentials(first, changed, require_client_authentication=True)

    def _configuration(self, pem: bytes) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(self._enrolled.key_pem, pem)], self._enrolled.authority_pem)
