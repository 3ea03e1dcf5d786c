"""Files in pieces that fit a gRPC message."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Iterator

CHUNK_BYTES = 256 * 1024


def file_chunks(path: Path, size_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """At least one chunk, so that an empty file arrives too."""
    with path.open("rb") as file:
        yield file.read(size_bytes)
        yield from iter(lambda: file.read(size_bytes), b"")


def pieces(content: bytes) -> Iterator[bytes]:
    return (content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES))


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in file_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()
