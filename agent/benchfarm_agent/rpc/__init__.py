"""Stubs generated from protos/agent, and the transport settings that both ends share."""

import os

# gRPC reads these once, when it starts. We only ever fork to exec, and its fork handlers can hang doing so.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # Its own knows no mDNS, and boards are often NAME.local.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
