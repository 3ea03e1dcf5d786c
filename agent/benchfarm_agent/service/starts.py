"""Which rounds were running when the machine went down. A coordinator that went down with it cannot count that."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from benchfarm_agent.boards.system_files import text


class Starts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._boot = text("proc/sys/kernel/random/boot_id")

    def count_reboots(self, round_id: str) -> int:
        return len(set(text(self._folder / round_id).split()) - {self._boot})

    @contextmanager
    def noted(self, round_id: str) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / round_id).open("a") as file:
            print(self._boot, file=file, flush=True)
            os.fsync(file.fileno())
        try:
            yield
        finally:
            self.forget(round_id)

    def forget(self, round_id: str) -> None:
        (self._folder / round_id).unlink(missing_ok=True)
