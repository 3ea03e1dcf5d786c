"""Files in pieces that fit a gRPC message."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

CHUNK_BYTES = 256 * 1024


def file_chunks(path: Path) -> Iterator[bytes]:
    """At least one chunk, so that an empty file arrives too."""
    with path.open("rb") as file:
        yield file.read(CHUNK_BYTES)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")
