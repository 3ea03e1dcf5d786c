"""Whether two arrays agree as well as their precision allows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchfarm.spec.measure import CheckLimits
from benchfarm.spec.result import OutputFacts

Array = np.ndarray[Any, Any]


@dataclass(frozen=True, order=True)
class Tolerance:
    rms: float  # The error's root mean square, as a share of the reference's.
    peak: float  # The largest error, as a share of the reference's largest magnitude.
    floor: float  # Errors up to this are always rounding.


_FP32 = Tolerance(5e-4, 1e-3, 1e-6)
_FP16 = Tolerance(2e-2, 5e-2, 1e-3)
_BF16 = Tolerance(0.1, 0.2, 1e-2)
_INT8 = Tolerance(0.2, 1, 1e-3)
_TOLERANCES = {"tf32": _FP16, "fp16": _FP16, "float16": _FP16, "int16": _FP16, "bf16": _BF16, "bfloat16": _BF16}
_TOLERANCES |= {"int8": _INT8, "uint8": _INT8}
_DISCRETE_SHARE = 0.01  # Rounding before a threshold flips a few values of a mask.
_ROWS_SHARE = 0.8
_ROWS_SAMPLED = 200


def tolerance_for(types: Iterable[str], quantization: Sequence[float] | None) -> Tolerance:
    """That of the coarsest type that took part."""
    tolerance = max(_TOLERANCES.get(name, _FP32) for name in types)
    return Tolerance(tolerance.rms, tolerance.peak, 2.5 * quantization[0]) if quantization else tolerance


def compare(
    pairs: list[tuple[Array, Array]], facts: OutputFacts, tolerance: Tolerance, limits: CheckLimits
) -> str | None:
    """Put the errors over all pairs into `facts`, and say what is wrong, if anything."""
    for a, b in pairs:
        if a.shape != b.shape:
            return f"has the shape {list(a.shape)}, and the reference's is {list(b.shape)}"
    ours, theirs = (np.concatenate([array.ravel() for array in side]) for side in zip(*pairs, strict=True))
    if "U" in (ours.dtype.kind, theirs.dtype.kind):
        return None if np.array_equal(ours, theirs) else "holds other text than the reference's"
    is_discrete, differing = theirs.dtype.kind in "biu", int(np.sum(ours != theirs))
    ours, theirs = _as_real(ours), _as_real(theirs)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return "has NaN or infinity in other places than the reference"
    if ours.size and not finite.any():
        return None
    ours, theirs = ours[finite], theirs[finite]
    errors = np.abs(ours - theirs) if ours.size else np.zeros(1)
    peak_error, norms = float(errors.max()), np.linalg.norm(ours) * np.linalg.norm(theirs)
    facts.max_abs_error, facts.mean_abs_error, facts.std_abs_error = (
        peak_error,
        float(errors.mean()),
        float(errors.std()),
    )
    facts.cosine = 1.0 if not peak_error else float(np.clip(ours @ theirs / norms, -1, 1)) if norms else 0.0
    figures = f"(max_abs_error {peak_error:.3g}, cosine {facts.cosine:.6g})"
    if limits != CheckLimits():
        too_far = limits.max_abs_error is not None and peak_error > limits.max_abs_error
        turned = limits.min_cosine is not None and facts.cosine < limits.min_cosine
        return f"is beyond the limits of measure.check {figures}" if too_far or turned else None
    if is_discrete:
        # Raw 8-bit values with no scale are still quantised numbers, which kernels round differently.
        off_by_rounding = tolerance.rms >= _INT8.rms and pairs[0][1].dtype.name.endswith("int8") and peak_error <= 2
        fine = off_by_rounding or differing <= _DISCRETE_SHARE * ours.size
        return None if fine else f"differs from the reference in {differing} of {ours.size} values"
    close = np.linalg.norm(errors) <= tolerance.rms * np.linalg.norm(theirs)
    if peak_error <= tolerance.floor or (close and peak_error <= tolerance.peak * np.abs(theirs).max()):
        return None
    # Softmax turns one rounding step between two close scores into a large change of both.
    if tolerance.rms > _FP32.rms and _moved_probability(pairs) <= 2 * tolerance.rms:
        return None
    return f"differs from the reference by more than rounding {figures}"


def _moved_probability(pairs: list[tuple[Array, Array]]) -> float:
    """The mean total variation distance, or infinity unless both sides hold probabilities along their last axis."""
    for array in (array for pair in pairs for array in pair):
        if array.ndim == 0 or not (
            np.all(array >= 0) and np.allclose(array.sum(axis=-1, dtype=np.float64), 1, atol=0.1)
        ):
            return math.inf
    return float(np.mean([np.abs(ours - theirs).sum(axis=-1, dtype=np.float64).mean() / 2 for ours, theirs in pairs]))


def rows_agree(ours: Array, theirs: Array, tolerance: Tolerance) -> bool:
    """Whether most rows of a selection, such as detections, are in the other too, in any order."""
    if ours.ndim != theirs.ndim or not (ours.size and theirs.size):
        return ours.size == theirs.size
    # In a single row, such as the top k scores, the elements are what was selected.
    width = theirs.shape[-1] if theirs.ndim > 1 and theirs.size > theirs.shape[-1] else 1
    if ours.size % width or min(ours.size, theirs.size) < _ROWS_SHARE * max(ours.size, theirs.size):
        return False
    ours, theirs = (np.nan_to_num(_as_real(array)).reshape(-1, width) for array in (ours, theirs))
    allowed = np.maximum(min(tolerance.peak, tolerance.rms * 2) * np.abs(theirs).max(axis=0), tolerance.floor)
    sampled = theirs[:: -(-len(theirs) // _ROWS_SAMPLED)]
    return bool(np.mean([(np.abs(ours - row) <= allowed).all(axis=1).any() for row in sampled]) >= _ROWS_SHARE)


def _as_real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1).ravel() if array.dtype.kind == "c" else array.astype(np.float64)
