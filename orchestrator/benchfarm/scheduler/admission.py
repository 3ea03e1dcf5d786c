"""Checking a plan that a client has made, which need not have been our own program."""

from pathlib import PurePosixPath

from pydantic import ValidationError

from benchfarm.models import formats
from benchfarm.scheduler.callers import Caller
from benchfarm.scheduler.farm import Farm
from benchfarm.spec.errors import BadInput, MissingFile
from benchfarm.spec.job import MAX_INPUT_BYTES, RunPlan, Variant
from benchfarm.spec.result import BackendFacts
from benchfarm.spec.sweep import MAX_JOBS
from benchfarm_agent.files import leads_out
from benchfarm_agent.service.artifact_cache import DigestMismatch


def read_plan(content: bytes) -> RunPlan:
    try:
        plan = RunPlan.model_validate_json(content)
    except ValidationError as error:
        raise BadInput(f"this is not a plan: {error.errors()[0]['msg']}") from None
    variants = range(len(plan.variants))
    if len(plan.jobs) > MAX_JOBS or not all(
        job.variant in variants and job.device in plan.devices for job in plan.jobs
    ):
        raise BadInput("the plan has too many jobs, or one without a model or device")
    for variant in plan.variants:
        if sum(abs(feed.size_bytes()) for feed in variant.feeds) > MAX_INPUT_BYTES:
            raise BadInput(f"the inputs of {variant.model.name} are over the limit")
        for name in variant.files:
            if leads_out(name):
                raise BadInput(f'the file name "{name}" leads out of the model\'s folder')
    return plan


def check_plan(plan: RunPlan, farm: Farm, caller: Caller) -> None:
    try:
        for sha256 in plan.files():
            if not farm.cache.path(sha256).exists():
                raise MissingFile(sha256)
    except DigestMismatch as error:
        raise BadInput(str(error)) from None
    if not caller.is_owner:
        _shield_our_machine(plan, farm)


def _shield_our_machine(plan: RunPlan, farm: Farm) -> None:
    """A local agent's workers run as the farm's owner, and could read its keys."""
    local = {name for name, spec in farm.inventory.items() if spec.is_local}
    runnable = [job for job in plan.jobs if job.error is None]
    uses: list[tuple[str, BackendFacts | None, int]] = []
    for job in runnable:
        uses += [(job.device, job.backend, job.variant), (job.device, job.timed_reference, job.variant)]
    for index in {job.variant for job in runnable}:
        places = plan.references.get(str(plan.variants[index].model.format), [])
        uses += [(place.device, place.backend, index) for place in places]
    checked = set()
    for device, backend, index in uses:
        if backend and device in local:
            variant = plan.variants[index]
            if (use := (device, backend.name, backend.environment, *variant.files.items())) not in checked:
                checked.add(use)
                _require_contained(farm, device, backend, variant)


def _require_contained(farm: Farm, device: str, backend: BackendFacts, variant: Variant) -> None:
    capabilities = farm.drivers[device].link.capabilities
    environments = (
        [each for each in capabilities.environments if each.name == backend.environment] if capabilities else []
    )
    adapters = [adapter for each in environments for adapter in each.backends if adapter.name == backend.name]
    if not (adapters and adapters[0].is_contained and variant.files):
        raise BadInput(f"only the farm's owner may run {backend.name} on \"{device}\", the coordinator's own machine")
    name, sha256 = next(iter(variant.files.items()))
    infos = [formats.inspect(farm.cache.path(sha256), name, format_) for format_ in adapters[0].formats]
    readable = [info for info in infos if info.error is None]
    if not readable or not all(
        str(PurePosixPath(side)) in variant.files for info in readable for side in info.side_files
    ):
        raise BadInput(f"{name} is damaged, or names a file that did not come with it")
