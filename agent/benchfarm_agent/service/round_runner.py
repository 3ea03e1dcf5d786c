"""Running the steps of one round."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, Mapping

from google.protobuf.json_format import MessageToDict, ParseDict

from benchfarm_agent.boards import nvidia
from benchfarm_agent.boards.identity import identify
from benchfarm_agent.rpc.agent_pb2 import Failure, Observation, Report, Round, Step, Worker
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.descendants import kill_descendants
from benchfarm_agent.service.worker_process import WorkerFailure, WorkerProcess

# Libraries size their own pools from these, and an idle pool that spins takes cores from the model.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class RoundRunner:
    def __init__(self, round_: Round, pythons: Mapping[str, str], cache: ArtifactCache, scratch: Path) -> None:
        self._round = round_
        self._pythons = pythons
        self._cache = cache
        self._scratch = scratch
        self._workers: dict[int, WorkerProcess] = {}
        self.cancelled = threading.Event()

    def cancel(self) -> None:
        self.cancelled.set()
        for worker in list(self._workers.values()):
            worker.kill()

    def run(self, lock_descriptor: int, results: Path) -> Report:
        """Run every step, up to the first failure. The caller holds the host lock alone."""
        report = Report(hardware=identify())
        with ExitStack() as cleanup:
            cleanup.callback(kill_descendants)
            for step in self._round.steps:
                try:
                    if step.phase == "start":
                        self._workers[step.worker] = self._spawn(step.worker, lock_descriptor)
                        cleanup.callback(self._workers[step.worker].close)
                    if self.cancelled.is_set():
                        break
                    report.observations.append(self._observe(step, results))
                except WorkerFailure as error:
                    failure = Failure(worker=step.worker, kind=error.kind, phase=step.phase, message=str(error))
                    report.failure.CopyFrom(failure)
                    break
        for index in range(len(self._round.workers)):
            report.logs.append(self._workers[index].log() if index in self._workers else "")
        return report

    def _spawn(self, index: int, lock_descriptor: int) -> WorkerProcess:
        worker = self._round.workers[index]
        if worker.environment not in self._pythons:
            raise WorkerFailure("unsupported", f'this device has no environment "{worker.environment}"')
        env = {**dict.fromkeys(_THREAD_VARIABLES, str(worker.settings.threads)), **worker.env}
        try:
            for file in worker.files:
                path = self._model_path(index, file.name)
                path.parent.mkdir(parents=True, exist_ok=True)
                os.link(self._cache.path(file.sha256), path)
            return WorkerProcess(self._pythons[worker.environment], env, self._scratch / str(index), [lock_descriptor])
        except OSError as error:
            raise WorkerFailure("device", f"cannot start a worker: {error}") from error

    def _model_path(self, index: int, name: str) -> Path:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise WorkerFailure("model", f'the file name "{name}" leads out of the model\'s folder')
        return self._scratch / str(index) / "model" / name

    def _observe(self, step: Step, results: Path) -> Observation:
        worker, process = self._round.workers[step.worker], self._workers[step.worker]
        observation = Observation(worker=step.worker, phase=step.phase)
        uses_gpu = step.phase == "execute" and worker.settings.accelerator.startswith("cuda")
        meter = nvidia.Meter() if uses_gpu else None
        reply = process.ask({"phase": step.phase, **self._arguments(step, worker, results)}, step.timeout_s)
        if meter:
            observation.gpus.extend(meter.read(process.pid))
        return ParseDict(reply, observation)

    def _arguments(self, step: Step, worker: Worker, results: Path) -> dict[str, Any]:
        if step.phase == "start":
            return {
                "settings": MessageToDict(worker.settings, preserving_proto_field_name=True),
                "model_path": str(self._model_path(step.worker, worker.files[0].name)),
                "inputs_path": str(self._cache.path(worker.inputs_sha256)),
            }
        if step.HasField("repeat"):
            return MessageToDict(step.repeat, preserving_proto_field_name=True)
        return {"outputs_path": str(results / f"outputs-{step.worker}")} if step.keep_outputs else {}
