"""Whether the agent's disk can take a round."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

_LEAST_FREE_BYTES = 4 << 20


def disk_problem(folder: Path) -> str | None:
    try:
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            return f"the disk of {folder} is full"
        # A worn card turns read-only, and a disk can run out of inodes.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder}: {error.strerror}"
    return None
