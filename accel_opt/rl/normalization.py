"""Running means and variances, pooled over ranks. What takes JAX arrays is for tracing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from accel_opt._count import Count
from accel_opt.graph import T, cpu, lib
from accel_opt.graph.library import Variable
from accel_opt.optim.agent_learner import AgentLearner
from accel_opt.optim.state import LearnerState
from accel_opt.rl.state import State

CLIP = 10.0
_EPSILON = 1e-8
_LARGE_ROW = 4096


class Sample(NamedTuple):
    """The number of some rows, with their mean and variance."""

    rows: int
    mean: jax.Array
    variance: jax.Array

    @property
    def deviation(self) -> jax.Array:
        return jnp.sqrt(self.variance + _EPSILON)


def pooled(
    learner: AgentLearner, state: LearnerState, rows: jax.Array, shares: Sequence[int]
) -> tuple[LearnerState, Sample]:
    """Of the rows of all ranks, whose numbers are in proportion to ``shares``."""
    mean, variance = _mean_and_variance(rows)
    if len(shares) == 1:
        return state, Sample(len(rows), mean, variance)
    state, everyone = learner.gather(state, jnp.stack([mean, variance]))
    weights = (np.array(shares, np.float32) / sum(shares)).reshape(-1, *[1] * mean.ndim)
    mean = (weights * everyone[:, 0]).sum(axis=0)
    variance = (weights * (everyone[:, 1] + (everyone[:, 0] - mean) ** 2)).sum(axis=0)
    return state, Sample(len(rows) * sum(shares) // shares[learner.rank], mean, variance)


def _mean_and_variance(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On CPU XLA would first write all the rows out as floats, so large ones are taken one at a time."""
    if not cpu.in_use() or math.prod(rows.shape[1:]) < _LARGE_ROW:
        rows = rows.astype(np.float32)
        return rows.mean(axis=0), rows.var(axis=0)

    def mean_of(term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        zeros = jnp.zeros(rows.shape[1:], np.float32)
        return jax.lax.scan(lambda total, row: (total + term(row.astype(np.float32)), None), zeros, rows)[0] / len(rows)

    first = rows[0].astype(np.float32)  # Differences from it round less than the values.
    mean = first + mean_of(lambda row: row - first)
    return mean, mean_of(lambda row: (row - mean) ** 2)


class Moments(NamedTuple):
    """The count, mean and variance of all rows seen.

    Late in a run a round moves them by less than float32 can show. So each has a rest, which keeps what rounding lost.
    """

    seen: Count
    mean: jax.Array
    mean_rest: jax.Array
    variance: jax.Array
    variance_rest: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], scale: ArrayLike = 1) -> "Moments":
        """Until there are rows, normalizing by them multiplies by ``scale``."""
        return cls.from_state({"count": 0} | with_rests(np.zeros(shape), np.ones(shape) / np.square(scale)))

    @classmethod
    def from_state(cls, state: State) -> "Moments":
        arrays = cls(Count.of(int(state["count"])), *(state[name] for name in cls._fields[1:]))
        return jax.tree.map(jnp.array, arrays)

    def to_state(self) -> State:
        return {"count": np.array(int(self.seen))} | {name: np.array(getattr(self, name)) for name in self._fields[1:]}

    @property
    def deviation(self) -> jax.Array:
        return jnp.sqrt(self.variance + _EPSILON)

    def merged(self, sample: Sample) -> "Moments":
        count = self.seen.plus(sample.rows)
        share, shift = sample.rows / count.minus(0), sample.mean - self.mean - self.mean_rest
        # Taking the initial variance away in the same sum would round a small one to nothing.
        variance = jnp.where(self.seen.minus(0) > 0, self.variance, 0)
        growth = share * (sample.variance - variance - self.variance_rest + (1 - share) * shift**2)
        return Moments(
            count, *_added(self.mean, self.mean_rest + share * shift), *_added(variance, self.variance_rest + growth)
        )


def exact(moments: State) -> list[np.ndarray]:
    """The mean and the variance of saved moments, in float64."""
    return [moments[name].astype(float) + moments[f"{name}_rest"] for name in ("mean", "variance")]


def with_rests(mean: np.ndarray, variance: np.ndarray) -> State:
    """The reverse of ``exact``."""
    state = {}
    for name, value in (("mean", mean), ("variance", variance)):
        state[name] = np.array(value, np.float32)
        state[f"{name}_rest"] = np.array(value - state[name], np.float32)
    return state


def _added(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum, and exactly what rounding it lost (Knuth's two-sum)."""
    result = total + term
    taken = result - total
    return result, (total - (result - taken)) + (term - taken)


class ObservationNormalizer:
    """Standardizes inside the graph, so that stored observations stay raw."""

    def __init__(self, shape: tuple[int, ...], scale: ArrayLike = 1) -> None:
        start = np.array([np.zeros(shape), np.ones(shape) / np.asarray(scale)], np.float32)
        self.statistics = lib.shared(start, "observation statistics")

    def __call__(self, observations: Variable) -> Variable:
        return T.clip((observations - self.statistics[0]) / self.statistics[1], -CLIP, CLIP)

    def load(self, moments: State) -> None:
        """For graphs that run outside a learner."""
        mean, variance = exact(moments)
        self.statistics.set_value(np.array([mean, np.sqrt(variance + _EPSILON)], np.float32))
