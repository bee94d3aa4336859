"""Feed-forward layers, with float32 parameters."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from accel_opt import _checks
from accel_opt.graph import T, conv2d, lib
from accel_opt.graph.library import Variable


class Layer:
    """Holds parameters, its own and those of the layers among its attributes. It can be an optimizer's target."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._own: list[Variable] = []
        self._own_statistics: list[Variable] = []

    def add_param(self, name: str, value: np.ndarray) -> Variable:
        """Make a float32 shared variable that ``get_params`` will list."""
        self._own.append(self._shared(name, value))
        return self._own[-1]

    def add_statistic(self, name: str, value: np.ndarray) -> Variable:
        """Make one that is not trained, and that ``get_statistics`` will list."""
        self._own_statistics.append(self._shared(name, value))
        return self._own_statistics[-1]

    def _shared(self, name: str, value: np.ndarray) -> Variable:
        return lib.shared(np.array(value, np.float32, order="C"), f"{self.name}.{name}")

    def get_params(self, trainable: bool = True) -> list[Variable]:
        """Each once. Sublayers may be kept in lists, tuples and dicts, to any depth."""
        return list(
            dict.fromkeys([*self._own, *(param for layer in self._sublayers() for param in layer.get_params())])
        )

    def get_statistics(self) -> list[Variable]:
        """The rest of the model, such as running means."""
        inner = (statistic for layer in self._sublayers() for statistic in layer.get_statistics())
        return list(dict.fromkeys([*self._own_statistics, *inner]))

    def _sublayers(self) -> Iterator["Layer"]:
        for name, value in vars(self).items():
            yield from _layers_in(value, f"{self.name}.{name}")


def _layers_in(value: object, label: str) -> Iterator[Layer]:
    if isinstance(value, Layer):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _layers_in(item, label)
    elif isinstance(value, set | frozenset) and any(isinstance(item, Layer) for item in value):
        raise TypeError(f"{label} keeps layers in a set, whose order differs between processes. Use a list or a dict.")


def initial_weights(rng: np.random.Generator, fan_in: int, fan_out: int, gain: float | None) -> tuple[Any, Any]:
    """A matrix and a bias: orthogonal times ``gain`` and zero, or with no gain both uniform within ±1/√fan_in."""
    if gain is None:
        bound = 1 / math.sqrt(fan_in)
        return rng.uniform(-bound, bound, (fan_in, fan_out)), rng.uniform(-bound, bound, fan_out)
    q, r = np.linalg.qr(rng.normal(size=(max(fan_in, fan_out), min(fan_in, fan_out))))
    q *= gain * np.sign(np.diag(r))
    return (q if fan_in >= fan_out else q.T), np.zeros(fan_out)


class Dense(Layer):
    """x·W + b. With a ``gain``, W starts orthogonal."""

    def __init__(
        self, n_in: int, n_out: int, *, rng: np.random.Generator, gain: float | None = None, name: str = "dense"
    ) -> None:
        super().__init__(name)
        weights, bias = initial_weights(rng, n_in, n_out, gain)
        self.W, self.b = self.add_param("W", weights), self.add_param("b", bias)

    def __call__(self, x: Variable) -> Variable:
        return T.dot(x, self.W) + self.b


class NoisyDense(Dense):
    """A dense layer with factorized Gaussian noise of learned scale on its weights (Fortunato et al. 2018)."""

    def __init__(
        self, n_in: int, n_out: int, *, rng: np.random.Generator, sigma: float = 0.5, name: str = "noisy"
    ) -> None:
        super().__init__(n_in, n_out, rng=rng, name=name)
        self._sizes = n_in, n_out
        self.W_sigma = self.add_param("W_sigma", np.full((n_in, n_out), sigma / math.sqrt(n_in)))
        self.b_sigma = self.add_param("b_sigma", np.full(n_out, sigma / math.sqrt(n_in)))

    def __call__(self, x: Variable, stream: Any = None) -> Variable:
        """All rows share one draw from ``stream``. Without a stream there is no noise."""
        if stream is None:
            return super().__call__(x)
        n_in, n_out = self._sizes
        draw = stream.normal(size=(n_in + n_out,), dtype="float32")
        noise = T.switch(draw < 0, -T.sqrt(abs(draw)), T.sqrt(abs(draw)))
        return super().__call__(x) + (T.dot(x * noise[:n_in], self.W_sigma) + self.b_sigma) * noise[n_in:]


class Conv(Layer):
    """A convolution over (batch, channels, rows, columns) with square filters and a bias. It pads with zeros."""

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: int,
        *,
        rng: np.random.Generator,
        stride: int = 1,
        padding: int = 0,
        gain: float | None = None,
        name: str = "conv",
    ) -> None:
        super().__init__(name)
        self._stride, self._padding = stride, _checks.count(f"{name}'s padding", padding, least=0)
        weights, bias = initial_weights(rng, n_in * size * size, n_out, gain)
        self.W, self.b = self.add_param("W", weights.T.reshape(n_out, n_in, size, size)), self.add_param("b", bias)

    def __call__(self, images: Variable) -> Variable:
        return conv2d(images, self.W, stride=self._stride, padding=self._padding) + self.b.dimshuffle("x", 0, "x", "x")
