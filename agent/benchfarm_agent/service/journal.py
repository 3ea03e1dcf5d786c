"""Rounds by id: each runs once, and its files stay on disk until the coordinator has them."""

from __future__ import annotations

import logging
import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import Iterator, Mapping

from benchfarm_agent.rpc.agent_pb2 import FilePart, Round, RoundEvent
from benchfarm_agent.rpc.chunks import file_chunks
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.host_lock import HostLock
from benchfarm_agent.service.round_runner import RoundRunner

_log = logging.getLogger(__name__)
_KEEP_UNCOLLECTED_S = 30 * 24 * 3600


class RoundLost(Exception):
    """The round ended without a report."""


class _Active:
    def __init__(self, runner: RoundRunner) -> None:
        self.runner = runner
        self.waiting: bool | None = None
        self.ended = False
        self.error = "the round was stopped"


class Journal:
    def __init__(self, state: Path, pythons: Mapping[str, str], cache: ArtifactCache, lock: HostLock) -> None:
        self._finished = state / "rounds"
        self._scratch = state / "scratch"
        self._pythons = pythons
        self._cache = cache
        self._lock = lock
        self._active: dict[str, _Active] = {}
        self._changed = threading.Condition()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._finished.mkdir(parents=True, exist_ok=True)
        for folder in self._finished.iterdir():
            if time.time() - folder.stat().st_mtime > _KEEP_UNCOLLECTED_S:
                shutil.rmtree(folder)

    def follow(self, round_: Round) -> Iterator[RoundEvent]:
        """Start the round unless it is known, and yield its progress, then its files."""
        folder = self._folder(round_.id)
        with self._changed:
            active = None if folder.exists() else self._active.get(round_.id) or self._start(round_)
        if active:
            yield from self._progress(active)
            if not folder.exists():
                raise RoundLost(active.error)
        for path in sorted(folder.iterdir()):
            for data in file_chunks(path):
                yield RoundEvent(part=FilePart(name=path.name, data=data))

    def forget(self, round_id: str) -> None:
        with self._changed:
            active = self._active.pop(round_id, None)
            if active:
                active.runner.cancel()
                # One that still waits for the host lock has no worker, and will start none.
                self._changed.wait_for(lambda: active.ended or active.waiting is not False, timeout=30)
            shutil.rmtree(self._folder(round_id), ignore_errors=True)

    def stop(self) -> None:
        for round_id in list(self._active):
            self.forget(round_id)

    def _folder(self, round_id: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", round_id):
            raise RoundLost(f"{round_id!r} is not a round id")
        return self._finished / round_id

    def _progress(self, active: _Active) -> Iterator[RoundEvent]:
        told: bool | None = None
        while True:
            with self._changed:
                while not active.ended and active.waiting == told:
                    self._changed.wait()
                if active.ended:
                    return
                told = active.waiting
            yield RoundEvent(waiting=bool(told))

    def _start(self, round_: Round) -> _Active:
        scratch = self._scratch / os.urandom(8).hex()
        active = self._active[round_.id] = _Active(RoundRunner(round_, self._pythons, self._cache, scratch))
        threading.Thread(target=self._run, args=(round_.id, active, scratch), daemon=True).start()
        return active

    def _run(self, round_id: str, active: _Active, scratch: Path) -> None:
        results = scratch / "results"
        try:
            with self._lock.hold(exclusive=True, on_wait=lambda: self._set_waiting(active, True)) as descriptor:
                self._set_waiting(active, False)
                if active.runner.cancelled.is_set():
                    return
                results.mkdir(parents=True)
                report = active.runner.run(descriptor, results)
                with (results / "report").open("wb") as file:
                    file.write(report.SerializeToString())
                    file.flush()
                    os.fsync(file.fileno())
                if not active.runner.cancelled.is_set():
                    results.rename(self._folder(round_id))
        except Exception as error:
            _log.exception("round %s failed", round_id)
            active.error = str(error)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with self._changed:
                active.ended = True
                if self._active.get(round_id) is active:
                    del self._active[round_id]
                self._changed.notify_all()

    def _set_waiting(self, active: _Active, waiting: bool) -> None:
        with self._changed:
            active.waiting = waiting
            self._changed.notify_all()
