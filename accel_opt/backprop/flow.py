"""A normalizing flow: invertible layers that map data to a Gaussian."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from accel_opt import _checks
from accel_opt.backprop.flow_layers import ActNorm, FlowLayer, sum_per_example
from accel_opt.graph import T, compile_function
from accel_opt.graph.fence import Link, chained, fenced
from accel_opt.graph.library import Variable, require_variable
from accel_opt.graph.subgraph import Trace, is_float, require_repeatable, trace


class Flow:
    """The density under which z, the data after all ``layers``, is N(0, σ²). It can be an optimizer's target.

    The backward pass inverts the layers one by one, so activation memory does not grow with their number. With
    ``save_memory=False`` it is ordinary autodiff. Every method hands its ``context`` on to each layer.
    """

    def __init__(self, layers: Iterable["FlowLayer | Flow"], *, sigma: float = 1.0, save_memory: bool = True) -> None:
        self.layers: list[FlowLayer] = []
        for number, layer in enumerate(layers):
            if not isinstance(layer, FlowLayer | Flow):
                raise TypeError(f"layers[{number}] must be a FlowLayer, not {type(layer).__name__}.")
            self.layers += layer.layers if isinstance(layer, Flow) else [layer]
        self._sigma, self._save_memory = _checks.real("sigma", sigma, positive=True), save_memory

    def get_params(self, trainable: bool = True) -> list[Variable]:
        return list(dict.fromkeys(param for layer in self.layers for param in layer.get_params()))

    def forward(self, x: Variable, *context: Any) -> tuple[Variable, Variable]:
        """z, and log|det ∂z/∂x| for each example."""
        state = start = [_batch(x, "x"), T.zeros([x.shape[0]], x.dtype)]
        roles = [f"layers[{number}] ({type(layer).__name__})" for number, layer in enumerate(self.layers)]
        traced = []
        for layer, role in zip(self.layers, roles, strict=True):
            step = functools.partial(_step, layer, role, context)
            if self._save_memory:
                made = trace(step, state)
                state = fenced(made.graph, [*state, *made.captured])
                traced.append((layer, role, made, state))
            else:
                state = step(*state)
        # The inverses come last, so that the forward draws get the seeds that they have without them.
        z, log_det = chained([_link(*each, context) for each in traced], start) if self._save_memory else state
        return z, log_det

    def inverse(self, z: Variable, *context: Any) -> Variable:
        """The x that ``forward`` maps to z."""
        x = _batch(z, "z")
        for layer in reversed(self.layers):
            x = layer.inverse(x, *context)
        return x

    def log_prob(self, x: Variable, *context: Any) -> Variable:
        """The log-density of each example: Σ log-dets − ½Σ(z²/σ² + log 2πσ²)."""
        z, log_det = self.forward(x, *context)
        variance, constant = (np.asarray(v, z.dtype) for v in (self._sigma**2, math.log(2 * math.pi * self._sigma**2)))
        return log_det - sum_per_example(z**2 / variance + constant) / 2

    def loss(self, x: Variable, *context: Any) -> Variable:
        """The mean negative log-density, in nats per example."""
        return -self.log_prob(x, *context).mean()

    def sample(self, shape: Sequence[Any], *context: Any, stream: Any, dtype: str = "float32") -> Variable:
        """Draw a z of ``shape``, batch axis included, from the RandomStream, and run the inverses on it."""
        noise = stream.normal(size=shape, dtype=dtype)
        return self.inverse(noise * np.asarray(self._sigma, dtype), *context)

    def initialize(self, batch: Any, *context: Any) -> None:
        """Set each ``ActNorm`` so that, on these arrays, its output has mean 0 and variance 1 in every feature."""
        values, extra = np.asarray(batch, np.float32), [T.as_tensor_variable(value) for value in context]
        x = source = _batch(T.TensorType("float32", shape=(None,) * values.ndim)("batch"), "batch")
        for layer in self.layers:
            if isinstance(layer, ActNorm):
                if x is not source:
                    values = compile_function([source], x, log_name="initialize_flow")(values)
                    x = source = x.type("batch")
                layer.initialize(values)
            x = layer.forward(x, *extra)[0]


def _batch(x: Variable, name: str) -> Variable:
    if not is_float(require_variable(x, name)):
        raise TypeError(f"{name} must hold floats, but is {x.type}. Cast it, and add noise to discrete data.")
    if x.ndim < 2:
        raise ValueError(f"{name} must have a batch axis and a feature axis, but has {x.ndim} in all.")
    return x


def _step(layer: FlowLayer, role: str, context: Sequence[Any], x: Variable, total: Variable) -> list[Variable]:
    returned = layer.forward(x, *context)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"The forward of {role} must return a pair: its output and log|det J|.")
    log_det = T.as_tensor_variable(returned[1])
    if log_det.ndim > 1:
        raise ValueError(f"The log|det J| of {role} has {log_det.ndim} axes. Sum it to one value per example.")
    return [require_variable(returned[0], f"The output of {role}"), total + log_det]


def _link(layer: FlowLayer, role: str, forward: Trace, after: Sequence[Variable], context: Sequence[Any]) -> Link:
    x, total = forward.graph.inputs[:2]

    def step(y: Variable, later_total: Variable) -> list[Variable]:
        rebuilt = require_variable(layer.inverse(y, *context), f"The inverse of {role}")
        if rebuilt.ndim != x.ndim:
            raise ValueError(f"The inverse of {role} gives {rebuilt.ndim} axes, but the layer's input has {x.ndim}.")
        # No gradient depends on the total so far, so it need not be rebuilt.
        return [rebuilt.astype(x.dtype), later_total.astype(total.dtype)]

    inverse = trace(step, after)
    require_repeatable(forward.graph, role)
    require_repeatable(inverse.graph, role)
    if inverse.generators and len(inverse.generators) != len(forward.generators):
        raise ValueError(
            f"{role} makes {len(forward.generators)} random draws in forward and {len(inverse.generators)} in "
            "inverse. To be replayed, they must be the same draws in the same order."
        )
    replay = dict(zip(inverse.generators, forward.generators, strict=False))
    return Link(forward.graph, forward.captured, inverse.graph, [replay.get(v, v) for v in inverse.captured])
