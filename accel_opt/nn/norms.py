"""Layers that standardize their input, and then scale and shift each feature."""

from collections.abc import Sequence

import numpy as np

from accel_opt import _checks
from accel_opt.graph import T
from accel_opt.graph.library import Variable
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
        axes = [_feature_axis(x)]
        centered = x - _mean(x, axes)
        return self._standardized(centered, _mean(centered**2, axes))
