"""The one timing loop, for every backend."""

from __future__ import annotations

import gc
import mmap
import sys
from time import perf_counter_ns
from typing import Callable


def repeat(
    run: Callable[[], object],
    heartbeat: memoryview,
    between: Callable[[], None] | None,
    min_runs: int = 0,
    max_runs: int = 0,
    min_time_s: float = 0,
    max_time_s: float | None = None,
) -> memoryview:
    """Time `run` again and again, and return the nanoseconds of each call. `between` is outside the clock."""
    # Mapped, not allocated: only the pages that samples reach count as this process's memory.
    samples_ns = memoryview(mmap.mmap(-1, 8 * max(1, max_runs))).cast("q")
    clock = perf_counter_ns
    count = 0
    gc.disable()
    began_ns = clock()
    enough_ns = began_ns + int(min_time_s * 1e9)
    deadline_ns = sys.maxsize if max_time_s is None else began_ns + int(max_time_s * 1e9)
    while count < max_runs:
        if between:
            between()
        start_ns = clock()
        run()
        end_ns = clock()
        samples_ns[count] = end_ns - start_ns
        heartbeat[0] = end_ns
        count += 1
        if end_ns >= enough_ns and (count >= min_runs or end_ns >= deadline_ns):
            break
    gc.enable()
    return samples_ns[:count]
