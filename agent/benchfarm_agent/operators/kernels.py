"""From the kernels of many profiled runs to those of a typical one."""

from __future__ import annotations

from dataclasses import replace
from statistics import median, median_low
from typing import Iterable, Sequence

from benchfarm_agent.backends.base import Kernel
from benchfarm_agent.operators.counting import total

# The first runs allocate and pack, and TorchScript optimises in its second.
DISCARDED_RUNS = 3


def merged(run: Iterable[Kernel]) -> dict[tuple[str, str], Kernel]:
    """By name and type, with the turns of a loop added up."""
    kernels: dict[tuple[str, str], Kernel] = {}
    for kernel in run:
        earlier = kernels.get((kernel.name, kernel.type))
        kernels[kernel.name, kernel.type] = kernel if earlier is None else _sum(earlier, kernel)
    return kernels


def typical(runs: Sequence[Iterable[Kernel]]) -> list[Kernel]:
    """Each kernel's medians. A run that took another branch counts as zero."""
    by_run = [merged(run) for run in runs]
    kernels = []
    for key, kernel in {key: kernel for run in by_run for key, kernel in run.items()}.items():
        absent = replace(kernel, time_ns=0, flops=0, moved_bytes=0)
        seen = [run.get(key, absent) for run in by_run]
        flops, moved_bytes = _median([k.flops for k in seen]), _median([k.moved_bytes for k in seen])
        kernels.append(replace(kernel, time_ns=median(k.time_ns for k in seen), flops=flops, moved_bytes=moved_bytes))
    return kernels


def _sum(a: Kernel, b: Kernel) -> Kernel:
    flops, moved_bytes = total([a.flops, b.flops]), total([a.moved_bytes, b.moved_bytes])
    return replace(a, time_ns=a.time_ns + b.time_ns, flops=flops, moved_bytes=moved_bytes)


def _median(figures: Sequence[int | None]) -> int | None:
    return None if None in figures else median_low(figure or 0 for figure in figures) or None
