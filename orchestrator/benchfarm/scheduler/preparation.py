"""What all jobs of one variant share: its inputs, and its reference."""

import asyncio
import hashlib
import json
from dataclasses import dataclass

from benchfarm.analysis.observations import observed
from benchfarm.datasets.synthetic import store_inputs
from benchfarm.fleet.agent_client import DeviceFault
from benchfarm.plan.rounds import CHECK_DRAWS, reference_steps, worker_for
from benchfarm.scheduler.driver import Farm, Tell
from benchfarm.spec.job import ReferencePlace, RunPlan, Variant
from benchfarm_agent.rpc.agent_pb2 import Failure, Report, Round


@dataclass(frozen=True)
class Prepared:
    inputs_sha256: str
    reference: Report | None

    @property
    def draws(self) -> list[str]:
        """The inputs that the reference has an answer for."""
        return [each.inputs_sha256 for each in observed([self.reference], "infer")] if self.reference else []


async def prepare(farm: Farm, plan: RunPlan, variant: Variant, tell: Tell) -> Prepared:
    count = 1 + (CHECK_DRAWS if plan.measure.check and variant.reference else 0)
    seed = plan.measure.seed
    timed, *others = await farm.compute(
        lambda: [store_inputs(variant.feeds, seed, farm.cache, n) for n in range(count)], tell
    )
    place = variant.reference
    if place is None or place.device not in farm.drivers:
        return Prepared(timed, None)
    # The timed inputs come again at the end, which shows state and randomness.
    draws = [*(draw for draw in dict.fromkeys(others) if draw != timed), timed] if others else []
    reference = await _reference(farm, plan, variant, place, timed, draws, tell)
    if reference.failure.phase == "infer" and len(draws) > 1:  # The model does not take such values.
        reference = await _reference(farm, plan, variant, place, timed, [timed], tell)
    return Prepared(timed, reference)


async def _reference(
    farm: Farm, plan: RunPlan, variant: Variant, place: ReferencePlace, timed: str, draws: list[str], tell: Tell
) -> Report:
    driver = farm.drivers[place.device]
    worker = worker_for(place.backend, variant, timed, driver.spec.env)
    identity = [variant.model.sha256, variant.signature, timed, draws, place.backend.model_dump(), driver.spec.env]
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    cached = await asyncio.to_thread(farm.store.reference, key)
    if cached and all(each.outputs_sha256 in farm.cache for each in cached.observations if each.outputs_sha256):
        return cached

    def commit(report: Report) -> None:
        # A failure may pass, and the runtime may have been upgraded since the run was planned.
        versions = [each.runtime_version for each in observed([report], "start")]
        if not report.HasField("failure") and place.backend.version and versions[0].startswith(place.backend.version):
            farm.store.add_reference(key, report)

    round_ = Round(id=f"{plan.id}.reference-{key[:32]}", workers=[worker], steps=reference_steps(plan.measure, draws))
    try:
        return await driver.run(round_, commit, f"{variant.model.name}: reference", tell)
    except DeviceFault as fault:
        return Report(failure=Failure(kind="device", phase="round", message=str(fault)))
