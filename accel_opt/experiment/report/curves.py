"""Learning curves, aligned on global steps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from accel_opt.experiment.report.statistics import estimate

_MOST_POINTS = 100


@dataclasses.dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    #: How many runs have a value at each step.
    runs: np.ndarray


def learning_curve(logs: Sequence[np.ndarray]) -> Curve | None:
    """From each run's columns of steps, mean return and episodes. No run is extended beyond what it logged."""
    logs = [log for log in logs if len(log)]
    if not logs:
        return None
    steps = np.unique(np.concatenate([log[:, 0] for log in logs]))
    if len(steps) > _MOST_POINTS:
        steps = np.linspace(steps[0], steps[-1], _MOST_POINTS).round()
    values = np.stack([_resample(log, steps) for log in logs])
    runs = np.count_nonzero(~np.isnan(values), axis=0)
    centre, low, high = estimate(values[:, runs > 0])
    return Curve(steps[runs > 0], centre, low, high, runs[runs > 0])


def _resample(log: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Rows are first pooled around their nearest point, so that a dense log is averaged and not merely sampled."""
    steps, returns, episodes = log.T
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, steps)
    weight, at, total = (np.bincount(nearest, column) for column in (episodes, episodes * steps, episodes * returns))
    filled = weight > 0
    values = np.interp(grid, at[filled] / weight[filled], total[filled] / weight[filled])
    return np.where((grid >= steps[0]) & (grid <= steps[-1]), values, np.nan)
