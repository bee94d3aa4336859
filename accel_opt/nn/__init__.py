"""The few layers and distributions that agents need. Each takes and returns ordinary graph variables."""

from accel_opt.nn.distributions import Categorical, DiagonalGaussian
from accel_opt.nn.fisher import fisher_loss
from accel_opt.nn.layers import Conv, Dense, Layer, NoisyDense
from accel_opt.nn.norms import BatchNorm, LayerNorm
from accel_opt.nn.recurrent import Gru, Lstm

__all__ = [
    "BatchNorm",
    "Categorical",
    "Conv",
    "Dense",
    "DiagonalGaussian",
    "Gru",
    "Layer",
    "LayerNorm",
    "Lstm",
    "NoisyDense",
    "fisher_loss",
]


def __dir__() -> list[str]:
    return __all__
