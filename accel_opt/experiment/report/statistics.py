"""Estimates over runs with their bootstrap intervals, within one environment and across several.

Those across environments follow Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical
Precipice". Each environment weighs the same in them, however many runs it has.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

_RESAMPLES = 2000
_QUANTILES = np.array([0.025, 0.975])
# Across environments, only so many resamples are in memory at a time.
_BATCH = 500

#: The scores of one setting's runs, with an array for each environment.
Scores = Sequence[np.ndarray]


def _middle(count: int) -> slice:
    return slice(count // 4, count - count // 4)


def _interval(resampled: np.ndarray) -> np.ndarray:
    """The two ends for each row of resampled estimates. This sort takes a fraction of ``np.quantile``'s time."""
    ordered, places = np.sort(resampled), _QUANTILES * (_RESAMPLES - 1)
    below, above = ordered[:, places.astype(int)], ordered[:, places.astype(int) + 1]
    return (below + places % 1 * (above - below)).T


def _shares(drawn: np.ndarray, count: int) -> np.ndarray:
    """For each row of indices below ``count``, the share of it that each index makes up."""
    cells = drawn + count * np.arange(len(drawn))[:, None]
    return np.bincount(cells.ravel(), minlength=len(drawn) * count).reshape(-1, count) / drawn.shape[1]


@functools.lru_cache(maxsize=4)
def _resample_weights(count: int) -> np.ndarray:
    """For each resample, the weight of each sorted value in its interquartile mean.

    Which values a resample trims depends on their order alone, so one matrix serves every point of every curve.
    """
    kept = np.sort(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))[:, _middle(count)]
    return _shares(kept, count)


def estimate(values: np.ndarray) -> np.ndarray:
    """The interquartile mean of each column, and the ends of its 95% interval, as three rows.

    ``values`` has a row for each run, with NaN where it has no value. One run gives no interval, which is NaN.
    """
    ordered, counts = np.sort(values, axis=0), np.count_nonzero(~np.isnan(values), axis=0)
    result = np.full((3, values.shape[1]), np.nan)
    for count in set(counts.tolist()) - {0}:
        columns = counts == count
        present = ordered[:count, columns]
        result[0, columns] = present[_middle(count)].mean(axis=0)
        if count > 1:
            ends = _interval(present.T @ _resample_weights(count).T)
            result[1:, columns] = ends.clip(present[0], present[-1])  # The weights add up to 1 but for rounding.
    return result


def _stratified(statistic: Callable[[list[np.ndarray]], np.ndarray], strata: Scores) -> np.ndarray:
    """Rows of estimates, lower ends and upper ends, from resampling each stratum by itself.

    ``statistic`` gets each stratum's weights by resample and run, and returns its figures by resample.
    """
    sizes, rng = [len(stratum) for stratum in strata], np.random.default_rng(0)
    centre = statistic([np.full((1, size), 1 / size) for size in sizes])
    if max(sizes) == 1:
        return np.concatenate([centre, np.full((2, centre.shape[1]), np.nan)])
    batches = [
        statistic([_shares(rng.integers(size, size=(_BATCH, size)), size) for size in sizes])
        for _ in range(_RESAMPLES // _BATCH)
    ]
    return np.concatenate([centre, _interval(np.concatenate(batches).T)])


def aggregate_iqm(scores: Scores) -> np.ndarray:
    """The interquartile mean of all environments' runs together, and the ends of its interval."""
    pooled = np.concatenate(scores)
    order = pooled.argsort()
    cut = len(pooled) // 4 / len(pooled)  # So that runs of equal weight are trimmed whole, as in ``estimate``.

    def statistic(weights: list[np.ndarray]) -> np.ndarray:
        ends = (np.hstack(weights)[:, order].cumsum(axis=1) / len(scores)).clip(cut, 1 - cut)
        return np.diff(ends, prepend=cut) @ pooled[order, None] / (1 - 2 * cut)

    return _stratified(statistic, scores)[:, 0].clip(pooled.min(), pooled.max())


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the share of runs that score above it and the ends of its interval, as three rows."""
    above = (np.concatenate(scores)[:, None] > thresholds) / len(scores)
    return _stratified(lambda weights: np.hstack(weights) @ above, scores).clip(0, 1)


def probability_of_improvement(scores: Scores, others: Scores) -> np.ndarray:
    """The chance that a run beats one of the others' in the same environment, and the ends of its interval.

    A tie counts as half.
    """
    rivals = [np.sort(other) for other in others]

    def statistic(weights: list[np.ndarray]) -> np.ndarray:
        chances = []
        for index, (own, rival) in enumerate(zip(scores, rivals, strict=True)):
            lowest = np.pad(weights[len(scores) + index].cumsum(axis=1), ((0, 0), (1, 0)))
            beaten = (lowest[:, rival.searchsorted(own, "left")] + lowest[:, rival.searchsorted(own, "right")]) / 2
            chances.append((weights[index] * beaten).sum(axis=1, keepdims=True))
        return np.mean(chances, axis=0)

    return _stratified(statistic, [*scores, *rivals])[:, 0].clip(0, 1)
