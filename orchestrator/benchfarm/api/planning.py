"""From a request to a plan. It is made in the client, so the coordinator never opens a path of the user's."""

import secrets
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchfarm.api.reading import current_user
from benchfarm.api.request import Request
from benchfarm.fleet.devices import survey_local
from benchfarm.home import Home
from benchfarm.models.sources import resolve_models
from benchfarm.plan.conditions import apply_conditions
from benchfarm.plan.jobs import expand_sweep
from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.scheduler.launcher import Notify, running_lab
from benchfarm.spec.errors import BadInput, suggest
from benchfarm.spec.inventory import Devices, local_only
from benchfarm.spec.job import RunPlan
from benchfarm.spec.model import StoredArray


@dataclass(frozen=True)
class Planned:
    plan: RunPlan
    files: dict[str, Path]  # By digest: what the jobs that can run need.


def find_devices(home: Home, inventory: Devices | None, notify: Notify) -> tuple[Devices, list[Device]]:
    lab = running_lab(home)
    if lab is None:
        inventory = inventory or local_only()
        return inventory, survey_local(inventory)
    for name in (inventory or {}).keys() - lab.inventory.keys():
        mend = suggest(name, lab.inventory, "devices") + " To change them: `farm down`, then `farm up -i INVENTORY`."
        raise BadInput(f'the running coordinator has no device "{name}"', mend)
    if any(spec != lab.inventory[name] for name, spec in (inventory or {}).items()):
        notify("the running coordinator's devices keep the settings that `farm up` gave them; this inventory's differ")
    from benchfarm.scheduler.client import CoordinatorClient

    with closing(CoordinatorClient(home, notify)) as client:
        return lab.inventory, [
            device for device in client.list_devices() if device.name in (inventory or lab.inventory)
        ]


def plan_run(home: Home, request: Request, notify: Notify) -> Planned:
    document, sweep, cache = request.document, request.sweep, home.artifacts

    def read_file(path: str, names: list[str], dtype: str | None) -> StoredArray:
        from benchfarm.datasets.input_files import store_input_file

        return store_input_file(document.path(path), names, dtype, cache)

    with document.locating():
        models = resolve_models(sweep.models, document, cache)
    inventory, devices = find_devices(home, request.inventory, notify)
    with document.locating():
        expansion = expand_sweep(sweep, models, devices, read_file)
        apply_conditions(expansion, request.only, request.gates)
    plan = RunPlan(
        id=_new_run_id(),
        name=request.name,
        user=current_user(),
        tags=request.tags,
        measure=sweep.measure,
        gates=sweep.gates or [],
        inventory=inventory,
        devices=expansion.devices,
        variants=expansion.variants,
        jobs=expansion.jobs,
    )
    paths = {sha256: path for model in models for sha256, path in model.files.values()}
    used = [plan.variants[index] for index in {job.variant for job in plan.jobs if job.error is None}]
    files = {sha256: paths[sha256] for variant in used for sha256 in variant.files.values()}
    stored = (str(feed.values) for variant in used for feed in variant.feeds if feed.source == "file")
    return Planned(plan, files | {sha256: cache.path(sha256) for sha256 in stored})


def _new_run_id() -> str:
    # A letter first, so that no spreadsheet takes it for a number. No vowels, so that it is no sweep's name.
    letters = "bcdfghjkmnpqrstvwxz"
    return secrets.choice(letters) + "".join(secrets.choice(letters + "23456789") for _ in range(7))
