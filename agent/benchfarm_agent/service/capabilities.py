"""What a device's Python environments can run."""

from __future__ import annotations

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping

from google.protobuf.json_format import ParseDict

from benchfarm_agent.boards.identity import identify
from benchfarm_agent.rpc.agent_pb2 import Capabilities, Environment
from benchfarm_agent.service.worker_process import WorkerFailure, WorkerProcess

_PROBE_TIMEOUT_S = 120


@dataclass(frozen=True)
class _Probed:
    environment: Environment
    worker_env: dict[str, str]
    modified_ns: dict[str, int | None]  # Of each folder on its path: installing a package changes one.
    is_stale: bool = False


class Environments:
    def __init__(self, others: Mapping[str, str]) -> None:
        self.pythons = {"default": sys.executable, **others}
        self._probed: dict[str, _Probed] = {}

    def forget(self) -> None:
        self._probed = {name: replace(probed, is_stale=True) for name, probed in self._probed.items()}

    def needs_probing(self, worker_env: Mapping[str, str]) -> bool:
        return not all(self._is_current(name, worker_env) for name in self.pythons)

    def describe(self, worker_env: Mapping[str, str]) -> Capabilities:
        with ThreadPoolExecutor() as pool:
            environments = pool.map(lambda name: self._describe(name, worker_env), self.pythons)
            return Capabilities(hardware=identify(), environments=list(environments))

    def _is_current(self, name: str, worker_env: Mapping[str, str]) -> bool:
        probed = self._probed.get(name)
        return (
            probed is not None
            and not probed.is_stale
            and probed.worker_env == dict(worker_env)
            and all(_modified_ns(folder) == then_ns for folder, then_ns in probed.modified_ns.items())
        )

    def _describe(self, name: str, worker_env: Mapping[str, str]) -> Environment:
        if not self._is_current(name, worker_env):
            python = self.pythons[name]
            try:
                with tempfile.TemporaryDirectory() as folder:  # noqa: SIM117  (Python 3.8 cannot wrap it)
                    with closing(WorkerProcess(python, worker_env, Path(folder))) as worker:
                        reply = worker.ask({"phase": "probe"}, _PROBE_TIMEOUT_S)
            except (OSError, WorkerFailure) as error:
                return Environment(name=name, problem=f"{python} cannot run a worker: {error}")
            modified_ns = {folder: _modified_ns(folder) for folder in reply.pop("path")}
            self._probed[name] = _Probed(ParseDict(reply, Environment(name=name)), dict(worker_env), modified_ns)
        return self._probed[name].environment


def _modified_ns(folder: str) -> int | None:
    path = Path(folder)
    return path.stat().st_mtime_ns if path.exists() else None
