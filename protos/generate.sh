#!/usr/bin/env bash
# Write the gRPC stubs below OUT/agent and OUT/orchestrator: generate.sh GENERATOR_VENV OUT
set -euo pipefail
export PATH="$(cd "$1" && pwd)/bin:$PATH"
protos=$(dirname "$0")

generate() {  # SOURCE_FOLDER OUT
  mkdir -p "$2"
  python -m grpc_tools.protoc "-Ibenchfarm_agent/rpc=$protos/agent" "-Ibenchfarm/rpc=$protos/coordinator" \
    --python_out="$2" --grpc_python_out="$2" --mypy_out="quiet:$2" --mypy_grpc_out="quiet:$2" "$1"/*.proto
}

generate "$protos/agent" "$2/agent"
generate "$protos/coordinator" "$2/orchestrator"
