"""Other ways through the backward pass: GradDrop, and gradients that keep few activations or none."""

from accel_opt.backprop.flow import Flow
from accel_opt.backprop.flow_layers import ActNorm, AffineCoupling, FlowLayer, InvertibleLinear
from accel_opt.backprop.graddrop import grad_drop
from accel_opt.backprop.recompute import recompute_grad
from accel_opt.backprop.reversible import reversible_stack

__all__ = [
    "ActNorm",
    "AffineCoupling",
    "Flow",
    "FlowLayer",
    "InvertibleLinear",
    "grad_drop",
    "recompute_grad",
    "reversible_stack",
]


def __dir__() -> list[str]:
    return __all__
