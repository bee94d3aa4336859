"""Invertible layers with float32 parameters (Dinh et al. 2017; Kingma and Dhariwal 2018).

Each takes (batch, features), or images as (batch, channels, rows, columns) with the channels as features.
"""

import abc
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from accel_opt import _checks
from accel_opt.graph import T, lib
from accel_opt.graph.library import Variable
from accel_opt.graph.matrix import inverse_and_log_det


class FlowLayer(abc.ABC):
    """Subclass this for a layer of your own. If it draws random numbers, both directions must do so in one order."""

    @abc.abstractmethod
    def forward(self, x: Variable, *context: Any) -> tuple[Variable, Variable]:
        """y, and log|det ∂y/∂x|: a value for each example, or one for all."""

    @abc.abstractmethod
    def inverse(self, y: Variable, *context: Any) -> Variable:
        """The x that ``forward`` maps to y."""

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return []


def sum_per_example(x: Variable) -> Variable:
    return x.sum(axis=list(range(1, x.ndim)))


def _parameter(name: str, value: Any) -> Variable:
    return lib.shared(np.array(value, np.float32, order="C"), name)


def _per_feature(vector: Variable, like: Variable) -> Variable:
    return vector.dimshuffle("x", 0, *["x"] * (like.ndim - 2))


def _mix(x: Variable, matrix: Variable) -> Variable:
    """x·W along the features, which for images is a 1x1 convolution."""
    if x.ndim == 2:
        return T.dot(x, matrix)
    return T.tensordot(x, matrix, [[1], [0]]).dimshuffle(0, x.ndim - 1, *range(1, x.ndim - 1))


def _at_every_position(log_det: Variable, x: Variable) -> Variable:
    return math.prod((x.shape[axis].astype(log_det.dtype) for axis in range(2, x.ndim)), start=log_det)


class ActNorm(FlowLayer):
    """y = (x + shift)·exp(log_scale) for each feature. It starts as the identity; see ``Flow.initialize``."""

    def __init__(self, size: int, *, name: str = "act_norm") -> None:
        self._name, self._size = name, _checks.count("size", size)
        self.shift, self.log_scale = (_parameter(f"{name}.{part}", np.zeros(size)) for part in ("shift", "log_scale"))

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return [self.shift, self.log_scale]

    def initialize(self, batch: Any) -> None:
        """Standardize each feature of this array. A constant one is only shifted."""
        batch = np.asarray(batch, np.float64)
        if batch.shape[1:2] != (self._size,) or not batch.size or not np.isfinite(batch).all():
            raise ValueError(
                f"{self._name} needs finite values of shape (batch, {self._size}, ...) to initialize from, and got "
                f"shape {batch.shape} with {np.sum(~np.isfinite(batch))} that are not finite."
            )
        axes = (0, *range(2, batch.ndim))
        mean, deviation = batch.mean(axes), batch.std(axes)
        varies = deviation > 1e-6 * abs(mean)  # Less than this is float32's rounding.
        self.shift.set_value(-mean.astype(np.float32))
        self.log_scale.set_value(-np.log(np.where(varies, deviation, 1)).astype(np.float32))

    def forward(self, x: Variable, *context: Any) -> tuple[Variable, Variable]:
        y = (x + _per_feature(self.shift, x)) * _per_feature(T.exp(self.log_scale), x)
        return y, _at_every_position(self.log_scale.sum(), x)

    def inverse(self, y: Variable, *context: Any) -> Variable:
        return y / _per_feature(T.exp(self.log_scale), y) - _per_feature(self.shift, y)


class InvertibleLinear(FlowLayer):
    """y = x·W, with W starting as a random orthogonal matrix."""

    def __init__(self, size: int, *, rng: np.random.Generator, name: str = "linear") -> None:
        q, r = np.linalg.qr(rng.normal(size=(_checks.count("size", size), size)))
        self.W = _parameter(f"{name}.W", q * np.sign(np.diag(r)))

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return [self.W]

    def forward(self, x: Variable, *context: Any) -> tuple[Variable, Variable]:
        return _mix(x, self.W), _at_every_position(inverse_and_log_det(self.W)[1], x)

    def inverse(self, y: Variable, *context: Any) -> Variable:
        return _mix(y, inverse_and_log_det(self.W)[0])


class _Perceptron:
    """A coupling's default net. Its last layer starts at zero, which makes the coupling the identity."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator, name: str) -> None:
        self._layers = []
        for number, (n_in, n_out) in enumerate(itertools.pairwise(sizes)):
            weights = rng.normal(0, n_in**-0.5, (n_in, n_out)) * (number < len(sizes) - 2)
            label = f"{name}.dense{number}"
            self._layers.append((_parameter(f"{label}.W", weights), _parameter(f"{label}.b", np.zeros(n_out))))

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return [param for layer in self._layers for param in layer]

    def __call__(self, x: Variable, *context: Variable) -> Variable:
        x = T.concatenate([x, *context], axis=1) if context else x
        for number, (weights, bias) in enumerate(self._layers):
            x = _mix(T.tanh(x) if number else x, weights) + _per_feature(bias, x)
        return x


class AffineCoupling(FlowLayer):
    """Keeps the first ``size // 2`` features, a, and maps the others, b, to b·exp(s(a)) + t(a).

    Args:
        size: The number of features.
        flip: Keep the last ``size // 2`` and change the first.
        rng: Initializes the default net, a tanh perceptron.
        hidden: The default net's widths.
        context_size: How many features of context the default net reads beside a.
        net: Your own ``net(a, *context)``, with twice as many output features as b: s and then t.
        params: The parameters of ``net``, if it has no ``get_params``.
        max_log_scale: s is squashed to within ± this, since a large scale makes the inverse inexact.
    """

    def __init__(
        self,
        size: int,
        *,
        flip: bool = False,
        rng: np.random.Generator | None = None,
        hidden: Sequence[int] = (64, 64),
        context_size: int = 0,
        net: Any = None,
        params: Iterable[Variable] | None = None,
        max_log_scale: float = 2.0,
        name: str = "coupling",
    ) -> None:
        kept = _checks.count("size", size, least=2) // 2
        self._changed, self._flip = size - kept, flip
        self._cut = self._changed if flip else kept
        self._limit = np.float32(_checks.real("max_log_scale", max_log_scale, positive=True))
        if net is None:
            if rng is None:
                raise TypeError("AffineCoupling needs rng, a numpy Generator, for its default net; or give it a net.")
            widths = [_checks.count("Each of hidden", width) for width in hidden]
            n_in = kept + _checks.count("context_size", context_size, least=0)
            net = _Perceptron([n_in, *widths, 2 * self._changed], rng, name)
        if params is None:
            if not hasattr(net, "get_params"):
                raise TypeError("The net of an AffineCoupling has no get_params. List its parameters in params.")
            params = net.get_params(trainable=True)
        self._net, self._params = net, list(params)

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return list(self._params)

    def forward(self, x: Variable, *context: Any) -> tuple[Variable, Variable]:
        a, b, log_scale, shift = self._parts(x, context)
        return self._join(a, b * T.exp(log_scale) + shift), sum_per_example(log_scale)

    def inverse(self, y: Variable, *context: Any) -> Variable:
        a, b, log_scale, shift = self._parts(y, context)
        return self._join(a, (b - shift) / T.exp(log_scale))

    def _parts(self, x: Variable, context: Sequence[Any]) -> tuple[Variable, ...]:
        first, second = x[:, : self._cut], x[:, self._cut :]
        a, b = (second, first) if self._flip else (first, second)
        out = self._net(a, *context)
        return a, b, self._limit * T.tanh(out[:, : self._changed] / self._limit), out[:, self._changed :]

    def _join(self, a: Variable, b: Variable) -> Variable:
        return T.concatenate([b, a] if self._flip else [a, b], axis=1)
