"""The estimates across environments, against rliable and against counting.

The expected values are those of rliable 1.2.0, which needs pandas<3. With ``scores`` from below and after
``np.random.seed(0)``, they come from ``rliable.library`` and ``rliable.metrics``:

    get_interval_estimates({"a": scores(0, runs)}, lambda x: np.array([aggregate_iqm(x)]), reps=10_000)
    create_performance_profile({"a": scores(0, 10)}, THRESHOLDS, reps=5000)
    get_interval_estimates({"a": (scores(0, 10), scores(1, 7))}, probability_of_improvement, reps=3000)

Its intervals are from other resamples than ours, so they agree only as far as resampling allows.
"""

import itertools

import numpy as np
import pytest
from scipy import stats

from accel_opt.experiment.report.statistics import aggregate_iqm, performance_profile, probability_of_improvement

pytestmark = pytest.mark.graphless

THRESHOLDS = [0.2, 0.35, 0.5, 0.75, 1.0]


def scores(seed, runs):
    """By run and environment. They are skewed, differ by environment, and have ties."""
    return (np.random.RandomState(seed).gamma(2.0, 0.15, (runs, 5)) + np.linspace(0, 0.4, 5)).round(2)


@pytest.mark.parametrize(
    ("runs", "iqm", "low", "high"), [(3, 0.5788888889, 0.4722, 0.6922), (10, 0.4846153846, 0.425, 0.55)]
)
def test_the_iqm_and_its_interval_are_rliables(runs, iqm, low, high):
    centre, *ends = aggregate_iqm(list(scores(0, runs).T))
    assert centre == pytest.approx(iqm, abs=1e-9)
    assert ends == pytest.approx([low, high], abs=0.05 * (high - low))


def test_the_profile_is_rliables():
    share, *ends = performance_profile(list(scores(0, 10).T), np.array(THRESHOLDS))
    np.testing.assert_allclose(share, [0.9, 0.72, 0.44, 0.12, 0.04], atol=1e-12)
    one_run = 0.0201
    np.testing.assert_allclose(ends, [[0.82, 0.62, 0.32, 0.04, 0.0], [0.96, 0.82, 0.56, 0.22, 0.1]], atol=one_run)


def test_the_probability_of_improvement_is_rliables():
    centre, *ends = probability_of_improvement(list(scores(0, 10).T), list(scores(1, 7).T))
    assert centre == pytest.approx(0.5071428571, abs=1e-9)
    assert ends == pytest.approx([0.3828, 0.6357], abs=0.0125)


def test_seeds_are_resampled_within_their_environment():
    assert aggregate_iqm([np.zeros(4), np.ones(4)]) == pytest.approx([0.5, 0.5, 0.5])


def test_an_environment_weighs_the_same_however_many_seeds_it_has(rng):
    own, others = ([rng.integers(6, size=size) / 5 for size in sizes] for sizes in [(2, 4, 6), (5, 1, 3)])
    repeated = np.concatenate([np.repeat(runs, 12 // len(runs)) for runs in own])
    assert aggregate_iqm(own)[0] == pytest.approx(stats.trim_mean(repeated, 0.25))
    assert performance_profile(own, np.array([0.4]))[0] == pytest.approx(np.mean(repeated > 0.4))
    wins = [[(a > b) + (a == b) / 2 for a, b in itertools.product(*pair)] for pair in zip(own, others, strict=True)]
    assert probability_of_improvement(own, others)[0] == pytest.approx(np.mean(list(map(np.mean, wins))))


def test_single_seeds_give_no_interval():
    np.testing.assert_array_equal(aggregate_iqm([np.array([0.0]), np.array([1.0])]), [0.5, np.nan, np.nan])
