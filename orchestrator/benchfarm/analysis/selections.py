"""Outputs of arg max, top k and NMS, where a tie may be broken either way."""

import numpy as np

from benchfarm.analysis.closeness import FP32, Array, Pairs, Tolerance, as_real, foreground_count, pooled

_ROWS_SHARE = 0.8
_ROWS_SAMPLED = 200
_TIE_SHARE = 1e-5  # Of the largest magnitude.


def rows_agree(ours: Array, theirs: Array, tolerance: Tolerance) -> bool:
    """Whether most rows of a selection, such as detections, are in the other too, in any order."""
    if ours.ndim != theirs.ndim or not (ours.size and theirs.size):
        return ours.size == theirs.size
    # In a single row, such as the top k scores, the elements are what was selected.
    width = theirs.shape[-1] if theirs.ndim > 1 and theirs.size > theirs.shape[-1] else 1
    if ours.size % width or min(ours.size, theirs.size) < _ROWS_SHARE * max(ours.size, theirs.size):
        return False
    ours, theirs = (np.nan_to_num(as_real(array)).reshape(-1, width) for array in (ours, theirs))
    allowed = np.maximum(min(tolerance.peak, tolerance.rms * 2) * np.abs(theirs).max(axis=0), tolerance.floor)
    sampled = theirs[:: -(-len(theirs) // _ROWS_SAMPLED)]
    return bool(np.mean([(np.abs(ours - row) <= allowed).all(axis=1).any() for row in sampled]) >= _ROWS_SHARE)


def shows_ties(scores: Array, tolerance: Tolerance) -> bool:
    """Whether a float output that agrees leaves the choice among its values open."""
    if tolerance.rms > FP32.rms:
        return True  # At a coarse precision, close scores tie all the time.
    ordered = np.sort(as_real(scores)[np.isfinite(as_real(scores))])
    is_tied = np.diff(ordered) <= _TIE_SHARE * np.abs(ordered).max(initial=0) / max(1, ordered.size / 100)
    return bool(is_tied.size and (is_tied[-1] or is_tied.mean() >= 0.5))


def indices_agree(pairs: Pairs, scores_tie: bool, scores_agree: bool) -> bool:
    ours, theirs = pooled(pairs)
    if ours.min(initial=0) < theirs.min(initial=0):
        return False
    # With no scores to look at, a choice that no input moves is probably a tie among equal values.
    is_constant = all(np.array_equal(each, pairs[0][1]) for _, each in pairs)
    is_map = theirs.size > 100 and 1 < len(np.unique(theirs)) < pairs[0][1].size / 10
    if scores_tie or (is_constant and not scores_agree and not is_map):
        return True
    differing = sum(max(a.size, b.size) - _shared_count(a, b, is_map) for a, b in pairs)
    return differing <= (foreground_count(theirs) if is_map else theirs.size) / 2


def _shared_count(ours: Array, theirs: Array, is_map: bool) -> int:
    """In a map of classes each place counts. In a choice of indices their order does not."""
    if is_map and ours.shape == theirs.shape:
        return int(np.sum(ours == theirs))
    return int(min(np.isin(ours, theirs).sum(), np.isin(theirs, ours).sum()))
