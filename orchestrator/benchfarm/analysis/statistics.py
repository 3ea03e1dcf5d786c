"""From the samples of several trials to one latency."""

from collections.abc import Sequence

import numpy as np

from benchfarm.analysis.observations import Samples
from benchfarm.spec.result import SAMPLES_FOR_PERCENTILE, Latency


def summarize(trials_ms: Sequence[Samples]) -> Latency:
    samples = np.concatenate(trials_ms)
    median = float(np.median(samples))
    clipped = _clip(samples)
    values = np.percentile(samples, [int(name[1:]) for name in SAMPLES_FOR_PERCENTILE])
    percentiles = {
        name: float(value) if len(samples) >= needed else None
        for (name, needed), value in zip(SAMPLES_FOR_PERCENTILE.items(), values, strict=True)
    }
    return Latency(
        median=median,
        ci95=_interval([float(np.median(trial)) for trial in trials_ms], median, float(samples.min())),
        mean=samples.mean(),
        std=_deviation(samples),
        min=samples.min(),
        max=samples.max(),
        clipped_mean=clipped.mean(),
        clipped_std=_deviation(clipped),
        runs=len(samples),
        trials=len(trials_ms),
        **percentiles,
    )


def _interval(medians: list[float], median: float, fastest: float) -> list[float] | None:
    """Student's t over the trials. The samples of one process agree far better than two processes do."""
    if len(medians) < 2:
        return None
    from scipy.special import stdtrit

    half = stdtrit(len(medians) - 1, 0.975) * np.std(medians, ddof=1) / len(medians) ** 0.5
    centre = np.mean(medians)
    return [float(min(median, max(fastest, centre - half))), float(max(median, centre + half))]


def _deviation(samples: Samples) -> float | None:
    return float(samples.std(ddof=1)) if len(samples) > 1 else None


def _clip(samples: Samples) -> Samples:
    """Drop what lies over two deviations from the mean until nothing does, in five passes at most."""
    for _ in range(5):
        kept = samples[np.abs(samples - samples.mean()) <= 2 * samples.std()]
        if len(kept) in (0, len(samples)):
            break
        samples = kept
    return samples
