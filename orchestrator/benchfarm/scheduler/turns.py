"""One job's next turn on its device. What it has done so far is read from the store, so a restart changes nothing."""

import asyncio
from functools import partial

from benchfarm.analysis.failures import find_error
from benchfarm.analysis.judge import Evidence, check_job, judge
from benchfarm.analysis.observations import rounds_named, timed_ms
from benchfarm.analysis.validity import has_enough, needs_profile
from benchfarm.fleet.agent_client import DeviceFault
from benchfarm.plan import rounds
from benchfarm.scheduler.driver import Farm, Tell
from benchfarm.scheduler.preparation import Prepared
from benchfarm.spec.job import RunPlan
from benchfarm.spec.result import BackendFacts, JobError, Result
from benchfarm_agent.rpc.agent_pb2 import Report, Round, Step
from benchfarm_agent.worker.tensors import read_tensors


class Turn:
    def __init__(self, farm: Farm, plan: RunPlan, position: int, attempt: int, prepared: Prepared, tell: Tell) -> None:
        self._farm = farm
        self._plan = plan
        self._job = plan.jobs[position]
        self._attempt = attempt
        self._prepared = prepared
        self._tell = tell
        self._rounds: dict[str, Report] = {}
        self._evidence = Evidence(
            planned=plan.unmeasured(position).model_copy(update={"inputs_sha256": prepared.inputs_sha256}),
            variant=plan.variants[self._job.variant],
            measure=plan.measure,
            rounds=self._rounds,
            reference=prepared.reference,
            read_tensors=lambda sha256: read_tensors(farm.cache.path(sha256)),
        )

    async def take(self) -> Result | None:
        """Run one more trial. If the job needs no more, store and return its result."""
        planned = self._evidence.planned
        self._rounds.update(await asyncio.to_thread(self._farm.store.rounds, planned.job))
        try:
            if not await self._advance():
                return None
            result = await self._farm.compute(partial(judge, self._evidence), self._tell)
        except DeviceFault as fault:
            error = JobError(kind="device", phase="round", message=str(fault))
            result = planned.model_copy(update={"status": error.status, "error": error})
        await asyncio.to_thread(self._farm.store.finish_job, self._plan.id, result)
        return result

    async def _advance(self) -> bool:
        job, measure, evidence = self._job, self._plan.measure, self._evidence
        if not evidence.trials:
            steps = rounds.first_trial_steps(measure, job.gate_samples, self._prepared.draws)
            await self._run("trial-1", job.backend, steps)
        elif not self._has_failed() and not has_enough(evidence.trials, measure):
            steps = rounds.trial_steps(measure, job.gate_samples)
            await self._run(f"trial-{len(evidence.trials) + 1}", job.backend, steps)
        if self._has_failed():
            return True
        is_done = has_enough(evidence.trials, measure)
        # Wrong outputs make more device time pointless. If none is to come, judging finds them.
        spends_more = len(evidence.trials) == 1 and (measure.profile or not is_done)
        if spends_more and (await self._farm.compute(partial(check_job, evidence), self._tell)).faults:
            return True
        if job.timed_reference:
            backend = job.timed_reference.model_copy(update={"cpus": job.backend.cpus})
            await self._run(f"reference-{len(evidence.trials)}", backend, rounds.trial_steps(measure))
        while is_done and needs_profile(profiles := rounds_named(self._rounds, "profile"), measure):
            steps = rounds.profile_steps(measure, float(timed_ms(evidence.trials[0]).min()))
            await self._run(f"profile-{len(profiles) + 1}", job.backend, steps)
        return is_done

    def _has_failed(self) -> bool:
        return find_error(self._evidence.planned, self._evidence.variant, self._evidence.trials) is not None

    async def _run(self, name: str, backend: BackendFacts, steps: list[Step]) -> None:
        if name in self._rounds:
            return
        driver, job_id = self._farm.drivers[self._job.device], self._evidence.planned.job
        worker = rounds.worker_for(backend, self._evidence.variant, self._prepared.inputs_sha256, driver.spec.env)
        round_ = Round(id=f"{job_id}.{self._attempt}.{name}", workers=[worker], steps=steps)
        commit = partial(self._farm.store.add_round, job_id, self._attempt, name)
        self._rounds[name] = await driver.run(round_, commit, f"{self._job.key}: {name.replace('-', ' ')}", self._tell)
