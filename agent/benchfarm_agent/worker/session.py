"""The phases of one trial, each observed in the same way on every backend."""

from __future__ import annotations

import base64
import dataclasses
import json
import mmap
import time
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from benchfarm_agent.backends import registry
from benchfarm_agent.backends.base import Settings
from benchfarm_agent.worker import memory, timing
from benchfarm_agent.worker.tensors import read_tensors, write_tensors


class Session:
    def __init__(self) -> None:
        with Path("heartbeat").open("r+b") as file:
            self._heartbeat = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self._observation: dict[str, Any] = {}
        self._restore_inputs: Callable[[], None] | None = None

    def observe(self, phase: str, arguments: dict[str, Any]) -> dict[str, Any]:
        phases: dict[str, Callable[..., None]] = {
            "start": self._start,
            "load": self._load,
            "prepare": self._prepare,
            "first_run": self._first_run,
            "warmup": self._repeat,
            "execute": self._repeat,
            "describe": self._describe,
        }
        self._observation = {}
        phases[phase](**arguments)
        return self._observation

    @contextmanager
    def _clocked(self) -> Iterator[None]:
        self._observation["started_unix_s"] = time.time()
        start_ns = time.perf_counter_ns()
        yield
        self._observation["duration_ns"] = time.perf_counter_ns() - start_ns
        self._observation["peak_rss_bytes"] = memory.peak_rss_bytes()

    def _start(self, settings: dict[str, Any], model_path: str, inputs_path: str) -> None:
        self._model_path, self._inputs_path = Path(model_path), Path(inputs_path)
        backend = registry.load(settings.pop("backend"))
        options = json.loads(settings.pop("options_json"))
        self._backend = backend(Settings(options=options, **settings))
        with self._clocked():
            self._observation["runtime_version"] = self._backend.start()

    def _load(self) -> None:
        with self._clocked():
            self._backend.load(self._model_path)

    def _prepare(self) -> None:
        self._inputs = read_tensors(self._inputs_path)
        self._checksums = self._input_checksums()
        with self._clocked():
            self._run = self._backend.prepare(self._inputs)

    def _first_run(self, outputs_path: str | None = None) -> None:
        with self._clocked():
            returned = self._run()
        if outputs_path:
            with Path(outputs_path).open("wb") as file:
                write_tensors(file, self._backend.outputs(returned))
        if self._input_checksums() != self._checksums:
            # The model writes to its inputs. Left alone, later runs would see other data, in the end inf or denormals.
            pairs = list(zip(self._inputs, read_tensors(self._inputs_path)))

            def restore_inputs() -> None:
                for fed, original in pairs:
                    np.copyto(fed.array, original.array)

            self._restore_inputs = restore_inputs

    def _repeat(self, **limits: Any) -> None:
        with self._clocked():
            samples_ns = timing.repeat(self._run, self._heartbeat, self._restore_inputs, **limits)
        self._observation["samples_ns"] = base64.b64encode(samples_ns).decode()

    def _describe(self) -> None:
        if self._restore_inputs:
            self._restore_inputs()
        del self._run  # It may hold the model, which the adapter may want to load again.
        self._observation["actual"] = dataclasses.asdict(self._backend.describe())

    def _input_checksums(self) -> list[int]:
        return [zlib.crc32(tensor.array.data) for tensor in self._inputs]
