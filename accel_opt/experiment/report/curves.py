"""Learning curves, aligned on global steps or on seconds."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from accel_opt.experiment.report.statistics import estimate

_MOST_POINTS = 100


@dataclasses.dataclass(frozen=True)
class Curve:
    #: Steps or seconds.
    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    #: How many runs have a value at each point.
    runs: np.ndarray


def learning_curve(logs: Sequence[np.ndarray], *, whole: bool = True) -> Curve | None:
    """From each run's columns of x, value and weight. No run is extended beyond what it logged.

    With ``whole``, x is a count, and so are the curve's points.
    """
    logs = [log for log in logs if len(log)]
    if not logs:
        return None
    grid = np.unique(np.concatenate([log[:, 0] for log in logs]))
    if len(grid) > _MOST_POINTS:
        grid = np.linspace(grid[0], grid[-1], _MOST_POINTS)
        grid = grid.round() if whole else grid
    values = np.stack([_resample(log, grid) for log in logs])
    runs = np.count_nonzero(~np.isnan(values), axis=0)
    centre, low, high = estimate(values[:, runs > 0])
    return Curve(grid[runs > 0], centre, low, high, runs[runs > 0])


def _resample(log: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Rows are first pooled around their nearest point, so that a dense log is averaged and not merely sampled."""
    x, logged, weights = log.T
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, x)
    weight, at, total = (np.bincount(nearest, column) for column in (weights, weights * x, weights * logged))
    filled = weight > 0
    values = np.interp(grid, at[filled] / weight[filled], total[filled] / weight[filled])
    return np.where((grid >= x[0]) & (grid <= x[-1]), values, np.nan)
