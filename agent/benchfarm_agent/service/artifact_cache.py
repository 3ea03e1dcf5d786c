"""A folder of files named by their SHA-256."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Iterable


class DigestMismatch(ValueError):
    pass


class ArtifactCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise DigestMismatch(f"{sha256!r} is not a SHA-256 digest")
        return self._folder / sha256

    def __contains__(self, sha256: str) -> bool:
        return self.path(sha256).exists()

    def add(self, chunks: Iterable[bytes], expected_sha256: str | None = None) -> str:
        """Store a file whole or not at all, and return its digest."""
        self._folder.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=self._folder, prefix="partial-")
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
                sha256 = digest.hexdigest()
                if expected_sha256 not in (None, sha256):
                    raise DigestMismatch(f"its SHA-256 is {sha256}, not {expected_sha256}")
                file.flush()
                # Also keeps the write-back out of the timed runs that follow.
                os.fsync(descriptor)
            partial.chmod(0o400)
            partial.replace(self.path(sha256))
        finally:
            partial.unlink(missing_ok=True)
        return sha256
