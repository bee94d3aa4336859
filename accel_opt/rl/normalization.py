"""Running means and variances, pooled over ranks."""

import numpy as np

from accel_opt.graph import T, lib
from accel_opt.graph.library import Variable
from accel_opt.rl.state import State
from accel_opt.rl.team import Team

_CLIP = 10.0
_EPSILON = 1e-8


class Moments:
    """The count, mean and variance of all rows seen. Only new rows are exchanged, so none counts twice."""

    def __init__(self, shape: tuple[int, ...], team: Team) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(shape), np.ones(shape)
        self._team = team

    def update(self, rows: np.ndarray) -> None:
        """Every member of the team calls this together, with or without rows."""
        mine = [len(rows), rows.mean(0, np.float64), rows.var(0, np.float64)] if len(rows) else None
        for count, mean, variance in filter(None, self._team.gather(mine, "the running statistics")):
            self.count += count
            share, shift = count / self.count, np.asarray(mean) - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * np.asarray(variance)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.variance + _EPSILON)

    def state_dict(self) -> State:
        return {"count": np.array(self.count), "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: State) -> None:
        self.count, self.mean, self.variance = int(state["count"]), state["mean"], state["variance"]


class ObservationNormalizer:
    """Standardizes inside the graph, so that stored observations stay raw."""

    def __init__(self, shape: tuple[int, ...], team: Team) -> None:
        self.moments = Moments(shape, team)
        self._statistics = lib.shared(self._stacked(), "observation statistics")

    def _stacked(self) -> np.ndarray:
        return np.array([self.moments.mean, self.moments.deviation], np.float32)

    def update(self, observations: np.ndarray) -> None:
        self.moments.update(observations.reshape(-1, *self.moments.mean.shape))
        self._statistics.set_value(self._stacked(), borrow=True)

    def load_state_dict(self, state: State) -> None:
        self.moments.load_state_dict(state)
        self._statistics.set_value(self._stacked(), borrow=True)

    def __call__(self, observations: Variable) -> Variable:
        return T.clip((observations - self._statistics[0]) / self._statistics[1], -_CLIP, _CLIP)


class RewardNormalizer:
    """Scales rewards by the deviation of a running discounted sum of them."""

    def __init__(self, n_envs: int, gamma: float, team: Team) -> None:
        self.moments = Moments((), team)
        self._gamma, self.sums = gamma, np.zeros(n_envs)

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Both arguments are (time, environment)."""
        sums = np.empty(rewards.shape)
        for t, reward in enumerate(rewards):
            sums[t] = self._gamma * self.sums + reward
            self.sums = np.where(ended[t], 0, sums[t])
        self.moments.update(sums.ravel())
        return np.clip(rewards / self.moments.deviation, -_CLIP, _CLIP)
