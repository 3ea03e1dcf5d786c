"""Writes to the store, off the event loop. Those that come while the disk is busy share one transaction."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import ParamSpec

from benchfarm.store.database import Store

P = ParamSpec("P")


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._batch: list[tuple[Callable[[], None], asyncio.Future[None]]] = []
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, write: Callable[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Returns once it is durable. Writes happen in order, even if their callers are cancelled."""
        done = asyncio.get_running_loop().create_future()
        self._batch.append((partial(write, *arguments, **keywords), done))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        await done

    async def flush(self) -> None:
        if self._task:
            await asyncio.shield(self._task)

    async def _drain(self) -> None:
        while self._batch:
            batch, self._batch = self._batch, []
            failure = None
            try:
                await asyncio.to_thread(self._commit, [write for write, _ in batch])
            except Exception as error:
                failure = error
            for _, done in batch:
                if not done.cancelled():
                    done.set_exception(failure) if failure else done.set_result(None)

    def _commit(self, writes: list[Callable[[], None]]) -> None:
        with self._store.transaction():
            for write in writes:
                write()
