"""Carrying out a run's pending jobs, on all of its devices at once."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby

from benchfarm.rpc.coordinator_pb2 import Progress
from benchfarm.scheduler.driver import Farm
from benchfarm.scheduler.preparation import Prepared, prepare
from benchfarm.scheduler.turns import Turn
from benchfarm.spec.errors import BadInput
from benchfarm.spec.job import RunPlan


async def execute(run_id: str, farm: Farm, send: Callable[[Progress], None]) -> None:
    plan = await asyncio.to_thread(farm.store.plan, run_id)
    await _Execution(farm, plan, await asyncio.to_thread(farm.store.pending, run_id), send).run()


class _Execution:
    def __init__(self, farm: Farm, plan: RunPlan, attempts: dict[int, int], send: Callable[[Progress], None]) -> None:
        self._farm = farm
        self._plan = plan
        self._attempts = attempts  # Of the pending jobs, by position.
        self._send = send
        self._total = sum(job.error is None for job in plan.jobs)
        self._prepared: dict[int, asyncio.Task[Prepared]] = {}

    async def run(self) -> None:
        queues: dict[str, list[int]] = defaultdict(list)
        for position in self._attempts:
            queues[self._plan.jobs[position].device].append(position)
        for name in queues.keys() - self._farm.drivers.keys():
            raise BadInput(
                f'the running coordinator has no device "{name}"', "Stop it with `farm down`, and try again."
            )
        if self._plan.measure.cooldown_c is not None and queues:
            self._tell(f"waiting for {self._plan.measure.cooldown_c:g} °C before each trial, where a device is warmer")
        drains = [asyncio.create_task(self._drain(positions)) for positions in queues.values()]
        try:
            await asyncio.gather(*drains)
        finally:
            tasks = [*drains, *self._prepared.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _drain(self, positions: list[int]) -> None:
        """The jobs of one model take turns trial by trial, so that the machine's drift hits all of them alike."""
        plan = self._plan
        for _, group in groupby(positions, lambda position: plan.variants[plan.jobs[position].variant].model.name):
            waiting = list(group)
            while waiting:
                for position in waiting:
                    await self._take_turn(position)
                # Back and forth, so that no job is always the later one.
                waiting = [position for position in reversed(waiting) if position in self._attempts]

    async def _take_turn(self, position: int) -> None:
        farm, plan, variant = self._farm, self._plan, self._plan.jobs[position].variant
        if variant not in self._prepared:
            self._prepared[variant] = asyncio.create_task(prepare(farm, plan, plan.variants[variant], self._tell))
        prepared = await self._prepared[variant]
        if result := await Turn(farm, plan, position, self._attempts[position], prepared, self._tell).take():
            del self._attempts[position]
            self._report(result_json=result.model_dump_json())

    def _tell(self, activity: str) -> None:
        self._report(activity=activity)

    def _report(self, **event: str) -> None:
        self._send(Progress(finished_jobs=self._total - len(self._attempts), total_jobs=self._total, **event))
