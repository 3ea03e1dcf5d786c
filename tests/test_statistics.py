import numpy as np
import pytest

from benchfarm.analysis.statistics import summarize


def test_the_interval_is_students_t_over_the_trials():
    latency = summarize([np.array([median - 5, median, median + 5]) for median in (19.0, 20.0, 21.0)])

    assert (latency.median, latency.runs, latency.trials) == (20, 9, 3)
    assert latency.ci95 == pytest.approx([20 - 4.3027 / 3**0.5, 20 + 4.3027 / 3**0.5], abs=1e-3)


def test_one_sample_has_no_interval_deviation_or_percentile():
    latency = summarize([np.array([2.0])])

    assert (latency.median, latency.ci95, latency.std, latency.p90) == (2, None, None, None)


@pytest.mark.parametrize(("name", "needed"), [("p90", 64), ("p95", 130), ("p99", 662)])
def test_a_percentile_waits_for_enough_samples(name, needed):
    assert getattr(summarize([np.arange(1.0, needed)]), name) is None
    assert getattr(summarize([np.linspace(0, 100, needed)]), name) == pytest.approx(int(name[1:]))


def test_clipping_drops_outliers_and_keeps_constant_samples():
    assert summarize([np.array([1.0] * 50 + [100.0])]).clipped_mean == 1
    assert summarize([np.full(10, 0.1)]).clipped_mean == pytest.approx(0.1)
