"""Layers that standardize their input, and then scale and shift each feature."""

import warnings
from collections.abc import Sequence

import numpy as np

from accel_opt import _checks
from accel_opt.graph import T, lib
from accel_opt.graph.library import Variable, is_variable
from accel_opt.nn.layers import Layer


class _Norm(Layer):
    """The features are the channels of (batch, channels, rows, columns), and the last axis of anything else."""

    def __init__(self, size: int, epsilon: float, name: str) -> None:
        super().__init__(name)
        size = _checks.count(f"{name}'s size", size)
        self._epsilon = np.float32(_checks.real(f"{name}'s epsilon", epsilon, positive=True))
        self.scale, self.shift = self.add_param("scale", np.ones(size)), self.add_param("shift", np.zeros(size))

    def _standardized(self, centered: Variable, variance: Variable) -> Variable:
        scale, shift = (_along_features(vector, centered) for vector in (self.scale, self.shift))
        return centered / T.sqrt(variance + self._epsilon) * scale + shift


def _as_float(x: Variable) -> Variable:
    """Pixels would wrap around below their mean."""
    return x if x.dtype.startswith("float") else x.astype("float32")


def _feature_axis(x: Variable) -> int:
    return 1 if x.ndim == 4 else x.ndim - 1


def _along_features(vector: Variable, x: Variable) -> Variable:
    return vector.dimshuffle([0 if axis == _feature_axis(x) else "x" for axis in range(x.ndim)])


def _mean(x: Variable, axes: Sequence[int]) -> Variable:
    return T.mean(x, axis=list(axes), keepdims=True).astype(x.dtype)


class LayerNorm(_Norm):
    """(x − μ)/√(σ² + ε)·scale + shift, with the moments of the ``size`` features of one sample (Ba et al. 2016).

    In images those are the channels of one pixel.
    """

    def __init__(self, size: int, *, epsilon: float = 1e-5, name: str = "layer_norm") -> None:
        super().__init__(size, epsilon, name)

    def __call__(self, x: Variable) -> Variable:
        x, axes = _as_float(x), [_feature_axis(x)]
        centered = x - _mean(x, axes)
        return self._standardized(centered, _mean(centered**2, axes))


class BatchNorm(_Norm):
    """The same with each feature's moments over the batch, and in images over the pixels (Ioffe and Szegedy 2015).

    A graph made with ``training=True`` takes the batch's moments, and whatever runs it moves the running ones:
    mean ← ρ·mean + (1 − ρ)·E[x], and variance ← ρ·variance + (1 − ρ)·E[(x − mean)²]. Otherwise it takes those.
    """

    def __init__(self, size: int, *, rho: float = 0.9, epsilon: float = 1e-5, name: str = "batch_norm") -> None:
        super().__init__(size, epsilon, name)
        self._share = np.float32(1 - _checks.real(f"{name}'s rho", rho, below=1))
        self.mean = self.add_statistic("mean", np.zeros(size))
        self.variance = self.add_statistic("variance", np.ones(size))

    def __call__(self, x: Variable, *, training: bool) -> Variable:
        if x.ndim < 2:
            raise ValueError(f"{self.name} needs a batch axis before the features, but its input has {x.ndim} axes.")
        if is_variable(training):
            raise TypeError(f"{self.name}'s training must be True or False, not a variable. Make a graph for each.")
        x = _as_float(x)
        if not training:
            # Or a solver would take them for parameters.
            mean, variance = (_along_features(lib.gradient.disconnected_grad(v), x) for v in (self.mean, self.variance))
            return self._standardized(x - mean, variance)
        axes = [axis for axis in range(x.ndim) if axis != _feature_axis(x)]
        mean = _mean(x, axes)
        variance = _mean((x - mean) ** 2, axes)
        # About the running mean, which all ranks share, their average is that of the whole batch.
        spread = variance + (mean - _along_features(self.mean, x)) ** 2
        moving = [self._moving(self.mean, mean), self._moving(self.variance, spread)]
        # They must be in the graph for their updates to run. The rewrites then take them out.
        return self._standardized(x - mean, variance + _along_features(0 * (moving[0] + moving[1]), x))

    def _moving(self, statistic: Variable, observed: Variable) -> Variable:
        """A clone that carries the update, so that graphs which only read the statistic leave it alone."""
        clone = statistic.clone()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting default_update")  # PyTensor 3 has nothing in its place.
            clone.default_update = clone + self._share * (observed.flatten().astype(clone.dtype) - clone)
        return clone
