"""Comparing a job's outputs with the reference's, on the same inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchfarm.analysis.closeness import Array, Tolerance, compare, rows_agree, tolerance_for
from benchfarm.spec.measure import CheckLimits
from benchfarm.spec.result import OutputFacts
from benchfarm_agent.rpc.agent_pb2 import Census
from benchfarm_agent.worker.tensors import Tensor

_MIN_RANDOM_SIZE = 32  # Fewer random values may repeat by chance.


@dataclass(frozen=True)
class Answers:
    """One worker's outputs."""

    first: list[Tensor]  # On the timed inputs, from a fresh state.
    later: dict[str, list[Tensor]] = field(default_factory=dict)  # By the inputs' digest.


@dataclass
class Check:
    outputs: list[OutputFacts]
    draws: int = 0
    faults: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def unchecked(answers: Answers) -> Check:
    return Check([_facts(tensor) for tensor in answers.first])


def check_outputs(
    job: Answers, reference: Answers, timed_sha256: str, census: Census, precisions: Iterable[str], limits: CheckLimits
) -> Check:
    check = unchecked(job)
    runs = [(job.first, reference.first)]
    # A model with state answers by its history, and the job's is longer than the reference's.
    if not census.is_stateful:
        runs += [(job.later[sha256], theirs) for sha256, theirs in reference.later.items() if sha256 in job.later]
    check.draws = len(runs) - (len(runs) > 1 and timed_sha256 in job.later)
    for counts in ([len(side) for side in run] for run in runs):
        if counts[0] != counts[1]:
            check.faults.append("it gave {} outputs, and the reference {}".format(*counts))
            return check
    again = {tensor.name: tensor for tensor in reference.later.get(timed_sha256, ())}
    matched = [{ours.name: (ours, theirs) for ours, theirs in _match(*run)} for run in runs]
    discrete: list[tuple[str, list[tuple[Array, Array]]]] = []
    vouched = False
    for facts in check.outputs:
        ours, theirs = matched[0][facts.name]
        if _is_random(theirs, again.get(theirs.name), census):
            check.caveats.append(f'"{facts.name}" differs from run to run in the reference too')
            if not census.selects and _values(ours).shape != _values(theirs).shape:
                check.faults.append(f'"{facts.name}" has the shape {facts.shape}, not {list(theirs.array.shape)}')
            continue
        pairs = [(_values(a), _values(b)) for a, b in (run[facts.name] for run in matched if facts.name in run)]
        tolerance = tolerance_for([*precisions, ours.dtype, theirs.dtype], ours.quantization or theirs.quantization)
        fault = compare(pairs, facts, tolerance, limits)
        is_real = pairs[0][1].dtype.kind in "fc"
        if fault is None:
            vouched |= is_real and facts.max_abs_error is not None
            if facts.max_abs_error is None and is_real:
                check.caveats.append(f'"{facts.name}" holds no finite value')
        elif census.selects and not is_real:
            discrete.append((facts.name, pairs))
        elif census.selects and limits == CheckLimits() and _same_selection(pairs, tolerance):
            vouched = True
            check.caveats.append(f'"{facts.name}" selects nearly the same rows, in another order')
        else:
            check.faults.append(f'"{facts.name}" {fault}')
    for name, pairs in discrete:
        _judge_indices(check, name, pairs, vouched)
    return check


def _facts(tensor: Tensor) -> OutputFacts:
    array = _values(tensor)
    has_order = array.dtype.kind in "biuf" and array.size > 0 and not np.isnan(array).all()
    argmax = int(np.nanargmax(array)) if has_order else None
    return OutputFacts(name=tensor.name, dtype=tensor.dtype, shape=list(array.shape), argmax=argmax)


def _values(tensor: Tensor) -> Array:
    """Dequantised, and in the source model's layout."""
    values = tensor.real_values()
    return np.moveaxis(values, -1, 1) if tensor.channels_last else values


def _match(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """By name, and what is left by position."""
    by_name = {tensor.name: tensor for tensor in theirs}
    own_names = {tensor.name for tensor in ours}
    if len(by_name) < len(theirs) or len(own_names) < len(ours):
        return list(zip(ours, theirs, strict=True))
    unnamed = (tensor for tensor in theirs if tensor.name not in own_names)
    return [(tensor, by_name.get(tensor.name) or next(unnamed)) for tensor in ours]


def _is_random(first: Tensor, again: Tensor | None, census: Census) -> bool:
    if again is None or (census.is_random and first.array.size < _MIN_RANDOM_SIZE):
        return census.is_random
    repeats = first.array.shape == again.array.shape and first.array.tobytes() == again.array.tobytes()
    return not repeats and (census.is_random or not census.is_stateful)


def _same_selection(pairs: list[tuple[Array, Array]], tolerance: Tolerance) -> bool:
    return all(rows_agree(ours, theirs, tolerance) for ours, theirs in pairs)


def _judge_indices(check: Check, name: str, pairs: list[tuple[Array, Array]], vouched: bool) -> None:
    """Ties may be broken either way, so an index that differs proves little."""
    sizes = sum(max(ours.size, theirs.size) for ours, theirs in pairs)
    shared = sum(_shared_count(ours, theirs) for ours, theirs in pairs)
    # If no input moves the reference's choice, it is probably a tie among equal values.
    constant = all(np.array_equal(theirs, pairs[0][1]) for _, theirs in pairs)
    if vouched or constant or shared >= math.ceil(sizes / 2):
        check.caveats.append(f'"{name}" differs in a way that ties can explain')
    else:
        check.faults.append(f'"{name}" agrees with the reference in only {shared} of {sizes} values')


def _shared_count(ours: Array, theirs: Array) -> int:
    if ours.shape == theirs.shape and (ours.ndim < 2 or ours.size > 4096 or len(np.unique(theirs)) < theirs.size):
        return int(np.sum(ours == theirs))  # A map of classes: each place counts.
    return int(np.isin(ours, theirs).sum())  # A choice of distinct indices: their order does not.
