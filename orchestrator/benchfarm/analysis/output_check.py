"""Comparing a job's outputs with the reference's, on the same inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchfarm.analysis.closeness import Array, Finding, Pairs, compare, tolerance_for
from benchfarm.analysis.selections import indices_agree, rows_agree, shows_ties
from benchfarm.spec.measure import CheckLimits
from benchfarm.spec.result import OutputFacts
from benchfarm_agent.rpc.agent_pb2 import Census
from benchfarm_agent.worker.tensors import Tensor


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

    def add(self, output: str, finding: Finding | None) -> None:
        if finding:
            (self.faults if finding.is_fault else self.caveats).append(f'"{output}" {finding.text}')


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
    excuses_ties = census.selects and limits == CheckLimits()
    indices: dict[str, tuple[Pairs, Finding]] = {}
    ties = []  # For each float output that agrees: whether it shows any.
    for facts in check.outputs:
        ours, theirs = matched[0][facts.name]
        if _is_random(theirs, again.get(theirs.name), census):
            check.add(facts.name, _compare_random(_values(ours), _values(theirs), census))
            continue
        pairs = [(_values(a), _values(b)) for a, b in (run[facts.name] for run in matched if facts.name in run)]
        tolerance = tolerance_for([*precisions, ours.dtype, theirs.dtype], ours.quantization or theirs.quantization)
        finding, kind = compare(pairs, facts, tolerance, limits), pairs[0][1].dtype.kind
        if finding and finding.is_fault and excuses_ties:
            if kind in "biu":
                indices[facts.name] = (pairs, finding)
                continue
            if kind == "f" and all(rows_agree(a, b, tolerance) for a, b in pairs):
                finding = Finding("selects nearly the same rows, in another order", is_fault=False)
                ties.append(True)
        elif finding is None and kind == "f" and excuses_ties:
            ties.append(shows_ties(pairs[0][1], tolerance))
        check.add(facts.name, finding)
    for name, (pairs, finding) in indices.items():
        agrees = indices_agree(pairs, scores_tie=any(ties), scores_agree=bool(ties))
        check.add(name, Finding("differs in a way that ties can explain", is_fault=False) if agrees else finding)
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
    if again is None:
        return census.is_random
    if first.array.shape != again.array.shape or first.array.tobytes() != again.array.tobytes():
        return census.is_random or not census.is_stateful
    # A few coin flips or drawn classes may repeat by chance. Several distinct floats do not.
    is_telling = first.array.size >= 32 or (first.array.dtype.kind == "f" and len(np.unique(first.array)) >= 8)
    return census.is_random and not is_telling


def _compare_random(ours: Array, theirs: Array, census: Census) -> Finding:
    if ours.shape != theirs.shape and not census.selects:
        return Finding(f"has the shape {list(ours.shape)}, and the reference's is {list(theirs.shape)}")
    if (
        ours.dtype.kind == theirs.dtype.kind == "f"
        and ours.size
        and np.isnan(ours).all()
        and not np.isnan(theirs).any()
    ):
        return Finding("is all NaN, and the reference's has none")
    return Finding("may differ from run to run in the reference too", is_fault=False)
