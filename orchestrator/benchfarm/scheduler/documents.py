"""Runs as they are read from the store and sent between client and coordinator."""

from collections.abc import Iterator

from pydantic import BaseModel

from benchfarm.analysis.gates import evaluate_gate
from benchfarm.rpc.coordinator_pb2 import JsonPart
from benchfarm.spec.result import RunDocument
from benchfarm.store.database import Store
from benchfarm_agent.rpc.chunks import CHUNK_BYTES


def run_document(store: Store, run_id: str) -> RunDocument:
    run, gates = store.run(run_id)
    results = store.results(run_id)
    return RunDocument(run=run, results=results, gates=[evaluate_gate(gate, results) for gate in gates])


def json_parts(document: BaseModel) -> Iterator[JsonPart]:
    content = document.model_dump_json().encode()
    return (JsonPart(data=content[start : start + CHUNK_BYTES]) for start in range(0, len(content), CHUNK_BYTES))
