"""Action distributions, a row for each sample.

``sample`` takes its noise as an argument, of the kind that ``noise`` draws with numpy and ``noise_from`` in the
graph. Zero noise gives the mode.
"""

import math
from typing import Any

import numpy as np

from accel_opt.graph import T, log_softmax
from accel_opt.graph.library import Variable

_LOG_SQRT_2PI = np.float32(math.log(2 * math.pi) / 2)
# A log-probability whose exponential is 0 in every dtype.
_IMPOSSIBLE = np.float32(-1000)


def pick(values: Variable, columns: Variable) -> Variable:
    """``values[i, columns[i]]`` for each row i."""
    return values[T.arange(columns.shape[0]), columns]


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
