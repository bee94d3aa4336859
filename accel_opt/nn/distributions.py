"""Action distributions, a row for each sample.

``sample`` takes its noise as an argument, of the kind that ``noise`` draws with numpy and ``noise_from`` in the
graph. Zero noise gives the mode.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.graph import T, log_softmax
from accel_opt.graph.library import Variable

_LOG_SQRT_2PI = np.float32(math.log(2 * math.pi) / 2)
# A log-probability whose exponential is 0 in every dtype.
_IMPOSSIBLE = np.float32(-1000)
#: The logit or value of what is never chosen. It is finite, so that a row of nothing else gives no NaN.
FORBIDDEN = np.float32(-1e30)


def pick(values: Variable, columns: Variable) -> Variable:
    """``values[i, columns[i]]`` for each row i."""
    return values[T.arange(columns.shape[0]), columns]


def by_factor(scores: Variable, sizes: Sequence[int], fill: np.float32 = FORBIDDEN) -> Variable:
    """From rows with the factors end to end, to the axes (row, factor, option). Smaller factors are filled up."""
    rows, most, blocks, start = scores.shape[0], max(sizes), [], 0
    for size, run in itertools.groupby(sizes):
        count = len(list(run))
        block = scores[:, start : (start := start + count * size)].reshape((rows, count, size))
        blocks.append(block if size == most else T.concatenate([block, T.alloc(fill, rows, count, most - size)], 2))
    return T.concatenate(blocks, axis=1)


class Categorical:
    def __init__(self, logits: Variable) -> None:
        self.log_probs = log_softmax(logits, axis=-1)

    @staticmethod
    def noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=shape).astype(np.float32)

    def noise_from(self, stream: Any) -> Variable:
        return stream.gumbel(0, 1, size=self.log_probs.shape, dtype=self.log_probs.dtype)

    def sample(self, noise: Variable) -> Variable:
        return T.argmax(self.log_probs + noise, axis=-1)

    def log_prob(self, actions: Variable) -> Variable:
        return pick(self.log_probs, actions)

    def entropy(self) -> Variable:
        """An action that is masked by a logit of −∞ adds nothing, to the value or to its gradient."""
        return -(T.exp(self.log_probs) * T.maximum(self.log_probs, _IMPOSSIBLE)).sum(axis=-1)


class MultiCategorical(Categorical):
    """Independent choices among ``sizes`` options each. Logits and noise have them end to end."""

    def __init__(self, logits: Variable, sizes: Sequence[int]) -> None:
        super().__init__(by_factor(logits, sizes))
        self._sizes = tuple(sizes)

    def noise_from(self, stream: Any) -> Variable:
        return stream.gumbel(0, 1, size=(self.log_probs.shape[0], sum(self._sizes)), dtype=self.log_probs.dtype)

    def sample(self, noise: Variable) -> Variable:
        return super().sample(by_factor(noise, self._sizes, np.float32(0)))

    def log_prob(self, actions: Variable) -> Variable:
        each = pick(self.log_probs.reshape((-1, max(self._sizes))), actions.ravel())
        return each.reshape((-1, len(self._sizes))).sum(axis=1)

    def entropy(self) -> Variable:
        return super().entropy().sum(axis=-1)


class DiagonalGaussian:
    def __init__(self, mean: Variable, log_std: Variable) -> None:
        self.mean, self.log_std = mean, log_std + T.zeros_like(mean)

    @staticmethod
    def noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def noise_from(self, stream: Any) -> Variable:
        return stream.normal(size=self.mean.shape, dtype=self.mean.dtype)

    def sample(self, noise: Variable) -> Variable:
        return self.mean + T.exp(self.log_std) * noise

    def log_prob(self, actions: Variable) -> Variable:
        z = (actions - self.mean) * T.exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + _LOG_SQRT_2PI).sum(axis=-1)

    def entropy(self) -> Variable:
        return (self.log_std + _LOG_SQRT_2PI + np.float32(0.5)).sum(axis=-1)
