"""Ends a process group when its owner dies, even by `kill -9`."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Sequence

# A shell is the smallest process that can wait on a pipe. A thread in the group could not:
# a runtime that hangs while holding the GIL would stop it too.
_SCRIPT = 'read _; kill -s KILL -- "-$1"; [ -z "$2" ] || rm -rf -- "$2"'


class Lifeline:
    def __init__(self, group_id: int, *, keep_open: Sequence[int] = (), scratch: Path | None = None) -> None:
        """Descriptors in `keep_open` stay open until the group is killed; `scratch` is deleted after that."""
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "benchfarm-lifeline", str(group_id), str(scratch or "")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=keep_open,
            env={"PATH": os.defpath},
            start_new_session=True,
        )

    def cut(self) -> None:
        """Kill the group now."""
        self._shell.communicate()
