"""Driving one device: one job at a time, trial by trial."""

import asyncio
from collections.abc import Callable

from benchfarm.analysis.judge import find_error, judge
from benchfarm.datasets.synthetic import store_inputs
from benchfarm.fleet.agent_client import AgentClient, Collected, DeviceFault
from benchfarm.fleet.devices import describe_device
from benchfarm.plan.rounds import trial_steps, worker_for
from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.inventory import DeviceSpec
from benchfarm.spec.job import RunPlan, Variant
from benchfarm.spec.result import JobError, Result
from benchfarm.store.database import Store, StoredRound
from benchfarm_agent.rpc.agent_pb2 import Report, Round
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.host_lock import HostLock
from benchfarm_agent.worker.tensors import read_tensors

Tell = Callable[[str], None]


class DeviceDriver:
    def __init__(
        self, name: str, spec: DeviceSpec, agent: AgentClient, store: Store, cache: ArtifactCache, lock: HostLock
    ) -> None:
        self._name = name
        self._spec = spec
        self._agent = agent
        self._store = store
        self._cache = cache
        self._lock = lock
        self._turn = asyncio.Lock()  # First come, first served: runs that share the device alternate job by job.
        self._last_inputs: tuple[Variant, str] | None = None

    async def describe(self) -> Device:
        return describe_device(self._name, self._spec, await self._agent.describe(self._spec.env))

    async def run_job(self, plan: RunPlan, position: int, attempt: int, tell: Tell) -> Result:
        if self._turn.locked():
            tell(f"waiting for {self._name}, which another run is using")
        async with self._turn:
            try:
                result = await self._measure(plan, position, attempt, tell)
            except DeviceFault as fault:
                error = JobError(kind="device", phase="round", message=str(fault))
                result = plan.unmeasured(position).model_copy(update={"status": error.status, "error": error})
            await asyncio.to_thread(self._store.finish_job, plan.id, result)
        return result

    async def _measure(self, plan: RunPlan, position: int, attempt: int, tell: Tell) -> Result:
        job, planned = plan.jobs[position], plan.unmeasured(position)
        variant = plan.variants[job.variant]
        planned.inputs_sha256 = await asyncio.to_thread(self._inputs, variant, plan.measure.seed)
        worker = worker_for(job, variant, planned.inputs_sha256, self._spec.env)
        # After a restart of the coordinator, some trials are already there.
        rounds = await asyncio.to_thread(self._store.rounds, planned.job)
        trials = [Report.FromString(stored.report) for stored in rounds]
        while len(trials) < plan.measure.trials and not (trials and find_error(planned, variant, trials)):
            name = f"trial-{len(trials) + 1}"
            steps = trial_steps(plan.measure, job.gate_samples, is_first=not trials)
            round_ = Round(id=f"{planned.job}.{attempt}.{name}", workers=[worker], steps=steps)
            activity = f"{job.key}: trial {len(trials) + 1} of {plan.measure.trials}"
            collected = await self._run_round(round_, activity, tell)
            rounds.append(await asyncio.to_thread(self._commit, planned.job, attempt, name, collected))
            await self._agent.forget(round_.id)
            trials.append(collected.report)
        return await asyncio.to_thread(self._judge, planned, variant, trials, rounds[0].outputs_sha256)

    async def _run_round(self, round_: Round, activity: str, tell: Tell) -> Collected:
        waiting_text = f"waiting for another benchmark on the machine of {self._name}"
        try:
            return await self._agent.run(round_, lambda waiting: tell(waiting_text if waiting else activity))
        except asyncio.CancelledError:
            await asyncio.shield(self._agent.forget(round_.id))
            raise

    def _inputs(self, variant: Variant, seed: int) -> str:
        if self._last_inputs is None or self._last_inputs[0] is not variant:
            with self._lock.hold(exclusive=False):
                self._last_inputs = (variant, store_inputs(variant.feeds, seed, self._cache))
        return self._last_inputs[1]

    def _commit(self, job_id: str, attempt: int, name: str, collected: Collected) -> StoredRound:
        has_outputs = 0 in collected.outputs and not collected.report.HasField("failure")
        outputs_sha256 = self._cache.add(collected.outputs[0]) if has_outputs else None
        stored = StoredRound(name, collected.report.SerializeToString(), outputs_sha256)
        self._store.add_round(job_id, attempt, stored)
        return stored

    def _judge(self, planned: Result, variant: Variant, trials: list[Report], outputs_sha256: str | None) -> Result:
        return judge(planned, variant, trials, read_tensors(self._cache.path(outputs_sha256)) if outputs_sha256 else [])
