"""Carrying out a run's pending jobs, on all of its devices at once."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from benchfarm.rpc.coordinator_pb2 import Progress
from benchfarm.scheduler.driver import DeviceDriver
from benchfarm.spec.errors import BadInput
from benchfarm.store.database import Store


async def execute(
    run_id: str, store: Store, drivers: dict[str, DeviceDriver], tell: Callable[[Progress], None]
) -> None:
    plan = await asyncio.to_thread(store.plan, run_id)
    attempts = await asyncio.to_thread(store.pending, run_id)
    queues: dict[str, list[int]] = defaultdict(list)
    for position in attempts:
        queues[plan.jobs[position].device].append(position)
    for name in queues.keys() - drivers.keys():
        raise BadInput(f'the running coordinator has no device "{name}"', "Stop it with `farm down`, and try again.")
    total = sum(job.error is None for job in plan.jobs)

    def progress(**event: str) -> None:
        tell(Progress(finished_jobs=total - len(attempts), total_jobs=total, **event))

    async def drain(driver: DeviceDriver, positions: list[int]) -> None:
        for position in positions:
            result = await driver.run_job(plan, position, attempts[position], lambda text: progress(activity=text))
            del attempts[position]
            progress(result_json=result.model_dump_json())

    tasks = [asyncio.create_task(drain(drivers[name], positions)) for name, positions in queues.items()]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
