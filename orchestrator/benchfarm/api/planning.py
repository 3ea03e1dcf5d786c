"""From a request to a plan. It is made in the client, so the coordinator never opens a path of the user's."""

import secrets
from pathlib import Path

from benchfarm.api.request import Request
from benchfarm.api.session import Session
from benchfarm.models.sources import resolve_models
from benchfarm.plan.conditions import apply_conditions
from benchfarm.plan.jobs import expand_sweep
from benchfarm.spec.job import RunPlan
from benchfarm.spec.model import StoredArray


class Planner:
    def __init__(self, session: Session, request: Request) -> None:
        self._session = session
        self._request = request
        self._cache = session.home.artifacts
        with request.document.locating():
            self._models = resolve_models(request.sweep.models, request.document, self._cache)

    def plan(self) -> RunPlan:
        """For the devices as they are now."""
        request, sweep = self._request, self._request.sweep
        devices = self._session.devices(request.inventory)
        with request.document.locating():
            expansion = expand_sweep(sweep, self._models, devices, self._read_file)
            apply_conditions(expansion, request.only, request.gates)
        expansion.drop_unused_devices()
        return RunPlan(
            id=_new_run_id(),
            name=request.name,
            tags=request.tags,
            measure=sweep.measure,
            gates=sweep.gates or [],
            **vars(expansion),
        )

    def files(self, plan: RunPlan) -> dict[str, Path]:
        """By digest: what the jobs that can run need."""
        paths = {sha256: path for model in self._models for sha256, path in model.files.values()}
        return {sha256: paths.get(sha256) or self._cache.path(sha256) for sha256 in plan.files()}

    def _read_file(self, path: str, names: list[str], dtype: str | None) -> StoredArray:
        from benchfarm.datasets.input_files import store_input_file

        return store_input_file(self._request.document.path(path), names, dtype, self._cache)


def _new_run_id() -> str:
    # A letter first, so that no spreadsheet takes it for a number. No vowels, so that it is no sweep's name.
    letters = "bcdfghjkmnpqrstvwxz"
    return secrets.choice(letters) + "".join(secrets.choice(letters + "23456789") for _ in range(7))
