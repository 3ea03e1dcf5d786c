"""Reading torch's profiler."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from benchfarm_agent.backends.base import BackendError, Kernel
from benchfarm_agent.operators import counting, kernels, precision, torch_trace

_OPERATOR = re.compile(r"\w+::\w+|fused_\w+")  # The latter are TorchScript's generated kernels.
_QUANTIZED = re.compile(r"quantized::|aten::quantized_|onednn::q")
_RUN = "benchfarm run"
_PROFILED_TYPES = {"c10::Half": "float16", "c10::BFloat16": "bfloat16", "long int": "int64", "int": "int32"}


class _Work(NamedTuple):
    flops: int | None = None
    moved_bytes: int | None = None
    is_on_host: bool = False


def element_types(recording: Any) -> Iterator[tuple[str, str]]:
    # In torch 2.11 only the raw events have types.
    first_types = {
        raw.correlation_id(): raw.dtypes()[0]
        for raw in recording.kineto_results.events()
        if raw.dtypes() and raw.dtypes()[0] not in ("", "Scalar", "ScalarList", "TensorList")
    }

    def computing(event: Any) -> Any:
        """Under autocast, an operator is called with fp32, and calls itself or another with the lower type."""
        inner = [each for each in event.cpu_children if precision.is_multiply_add(each.name) and each.id in first_types]
        return computing(inner[0]) if inner and precision.is_multiply_add(event.name) else event

    for event in _outermost_operators(recording.function_events):
        if _QUANTIZED.match(event.name):
            yield event.name, "float" if "fp16" in event.name else "int8"  # Half-precision weights are widened.
        elif (element := first_types.get(computing(event).id)) is not None:
            yield event.name, _PROFILED_TYPES.get(element, element)


def profile(torch: Any, run: Callable[[], Any], runs: int, device: Any) -> list[Kernel]:
    profiler, on_gpu = torch.autograd.profiler, device.type == "cuda"
    options = {"use_device": "cuda", "use_kineto": True} if on_gpu else {}
    with profiler.profile(**options) as recording:
        for _ in range(kernels.DISCARDED_RUNS + runs):
            with profiler.record_function(_RUN):
                run()
    # The GPU's own events are listed too, but each is also credited to the operator that launched it.
    events = [event for event in recording.function_events if event.device_type == torch.autograd.DeviceType.CPU]
    starts_us = sorted(event.time_range.start for event in events if event.name == _RUN)
    by_run: list[list[Any]] = [[] for _ in range(len(starts_us) + 1)]
    for event in sorted(_outermost_operators(events), key=lambda event: event.time_range.start):
        by_run[bisect_right(starts_us, event.time_range.start)].append(event)
    kept = by_run[1 + kernels.DISCARDED_RUNS :]
    if on_gpu and not all(any(event.device_time_total for event in run_events) for run_events in kept):
        raise BackendError("unsupported", "torch's profiler got no times from the GPU: CUPTI is absent or not allowed")
    work = _work(torch, run)
    return kernels.typical([list(_kernels(run_events, work, device)) for run_events in kept])


def _kernels(events: Sequence[Any], work: dict[str, list[_Work]], device: Any) -> Iterator[Kernel]:
    counts = Counter(event.name for event in events)
    seen: Counter[str] = Counter()
    for event in events:
        turn, traced = seen[event.name], work.get(event.name, [])
        seen[event.name] += 1
        # The trace was another run. If it called this operator more or less often, its figures fit other calls.
        flops, moved_bytes, is_on_host = traced[turn] if len(traced) == counts[event.name] else _Work()
        if device.type == "cpu" or (is_on_host and not event.device_time_total):
            time_us, place = event.cpu_time_total, "cpu"
        else:
            time_us, place = event.device_time_total, str(device)
        name = f"{event.name.rpartition('::')[2]}_{turn}"
        yield Kernel(name, event.name, round(time_us * 1000), place, flops, moved_bytes)


def _work(torch: Any, run: Callable[[], Any]) -> dict[str, list[_Work]]:
    """The profiler shows no results, so the sizes come from a trace."""
    work: dict[str, list[_Work]] = {}

    def observe(call: torch_trace.Call) -> None:
        touched = [*call.inputs, *call.outputs]
        moved_bytes = None
        if call.packed is not None and not any(t.is_nested or t.layout != torch.strided for t in touched):
            sources = {tensor.untyped_storage().data_ptr() for tensor in call.inputs}
            is_view = all(tensor.untyped_storage().data_ptr() in sources for tensor in call.outputs)
            if call.written or not is_view:
                read = call.inputs[1:] if call.operator == "aten::copy_" else [*call.inputs, *call.packed]
                moved_bytes = counting.moved_bytes(call.operator, _size_bytes(read), _size_bytes(call.outputs))
        is_on_host = all(tensor.device.type == "cpu" for tensor in touched)
        work.setdefault(call.operator, []).append(_Work(call.flops or None, moved_bytes, is_on_host))

    torch_trace.trace(torch, run, observe)
    return work


def _size_bytes(tensors: Sequence[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _outermost_operators(events: Sequence[Any]) -> Iterator[Any]:
    for event in events:
        ancestor = event.cpu_parent
        while ancestor is not None and not _OPERATOR.fullmatch(ancestor.name):
            ancestor = ancestor.cpu_parent
        if ancestor is None and _OPERATOR.fullmatch(event.name):
            yield event
