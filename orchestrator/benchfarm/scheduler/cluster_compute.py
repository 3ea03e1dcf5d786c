"""Running the steps of `work` as Ray tasks, on nodes that share no folder with the coordinator."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import ray

from benchfarm.scheduler.compute import Compute
from benchfarm.scheduler.seating import Tell
from benchfarm.scheduler.work import require
from benchfarm.spec.errors import FarmError
from benchfarm_agent.rpc.chunks import file_chunks
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.host_lock import HostLock, default_lock_path

T = TypeVar("T")
_PIECE_BYTES = 16 << 20


class ClusterCompute(Compute):
    async def run(self, step: Callable[..., T], *arguments: Any, files: set[str], tell: Tell) -> T:
        def pack() -> dict[str, list[Any]]:
            require(self._cache, files)
            return {each: list(map(ray.put, file_chunks(self._cache.path(each), _PIECE_BYTES))) for each in files}

        def unpack(made: list[tuple[str, int]]) -> None:
            for sha256, count in made:
                self._cache.add((ray.get(next(pieces)) for _ in range(count)), sha256)

        task: Any = _task
        stream = task.options(name=f"benchfarm.{step.__name__}").remote(step, arguments, await self._locked(pack, tell))
        try:
            first, *rest = [reference async for reference in stream]
            value, made = await first
            if made:
                pieces = iter(rest)
                await self._locked(lambda: unpack(made), tell)
        except asyncio.CancelledError:
            ray.cancel(stream)
            raise
        except ray.exceptions.RayError as error:
            raise FarmError(f"a task failed on the Ray cluster: {str(error).strip().splitlines()[-1]}") from error
        return value  # type: ignore[no-any-return]


@ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
def _task(step: Callable[..., Any], arguments: tuple[Any, ...], files: dict[str, list[Any]]) -> Iterator[Any]:
    """Yields the step's value with a list of the files that it made, then their pieces."""
    # The node may be a device too.
    with tempfile.TemporaryDirectory() as folder, HostLock(default_lock_path()).hold(exclusive=False):
        cache = ArtifactCache(Path(folder))
        for sha256, pieces in files.items():
            cache.add((ray.get(piece) for piece in pieces), sha256)
        value = step(cache, *arguments)
        made = [path for path in Path(folder).iterdir() if path.name not in files]
        yield value, [(path.name, max(1, -(-path.stat().st_size // _PIECE_BYTES))) for path in made]
        for path in made:
            # Ray sends values into a generator, and `yield from` would pass them on to an iterator that takes none.
            for piece in file_chunks(path, _PIECE_BYTES):  # noqa: UP028
                yield piece
