"""The interquartile mean over runs, and its bootstrap interval."""

import functools

import numpy as np

_RESAMPLES = 2000
_PERCENTILES = 2.5, 97.5


def _middle(count: int) -> slice:
    return slice(count // 4, count - count // 4)


@functools.lru_cache(maxsize=32)
def _resample_weights(count: int) -> np.ndarray:
    """For each resample, the weight of each sorted value in its interquartile mean.

    Which values a resample trims depends on their order alone, so one matrix serves every point of every curve.
    """
    kept = np.sort(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))[:, _middle(count)]
    return np.stack([np.bincount(row, minlength=count) for row in kept]) / kept.shape[1]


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
            ends = np.percentile(_resample_weights(count) @ present, _PERCENTILES, axis=0)
            result[1:, columns] = ends.clip(present[0], present[-1])  # The weights add up to 1 but for rounding.
    return result
