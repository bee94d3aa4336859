"""A deep residual trunk, which can trade time for the memory of its backward pass."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np

from accel_opt import _checks, nn
from accel_opt.backprop import recompute_grad, reversible_stack
from accel_opt.graph.library import Variable

Backprop = Literal["plain", "recompute", "reversible"]


class ResidualTrunk(nn.Layer):
    """A dense layer from ``n_in`` to ``width``, and then ``blocks`` residual blocks of two dense layers each.

    A block maps two streams, which start equal, to y₁ = x₁ + dense(act(x₂)) and y₂ = x₂ + dense(act(y₁)). The
    output is the activation of their mean. ``backprop`` changes neither that function nor the parameters, only
    what the backward pass keeps: everything, the streams at every √blocks-th block, or the last streams alone.
    """

    def __init__(
        self,
        n_in: int,
        width: int,
        blocks: int,
        *,
        rng: np.random.Generator,
        activation: Callable[[Variable], Variable],
        backprop: Backprop = "plain",
        name: str = "residual",
    ) -> None:
        super().__init__(name)
        if backprop not in get_args(Backprop):
            raise ValueError(_checks.unknown("backprop", backprop, get_args(Backprop)))
        self.size, self._activation, self._backprop = _checks.count("width", width), activation, backprop
        gain = 1 / math.sqrt(_checks.count("blocks", blocks))  # The streams' variance is then bounded at any depth.
        self.entry = nn.Dense(n_in, width, rng=rng, gain=math.sqrt(2), name=f"{name}.entry")
        self.layers = [
            nn.Dense(width, width, rng=rng, gain=gain, name=f"{name}.block{number}.{half}")
            for number in range(blocks)
            for half in "fg"
        ]

    def __call__(self, x: Variable) -> Variable:
        branches = [functools.partial(self._branch, layer) for layer in self.layers]
        blocks: Sequence = list(zip(branches[::2], branches[1::2], strict=True))
        x1 = x2 = self.entry(x)
        if self._backprop == "recompute":
            # The backward pass holds each segment's input and one segment's inside: least at this length.
            length = math.isqrt(len(blocks))
            for start in range(0, len(blocks), length):
                x1, x2 = recompute_grad(reversible_stack)(blocks[start : start + length], x1, x2, save_memory=False)
        else:
            x1, x2 = reversible_stack(blocks, x1, x2, save_memory=self._backprop == "reversible")
        return self._activation((x1 + x2) / 2)

    def _branch(self, layer: nn.Dense, x: Variable) -> Variable:
        return layer(self._activation(x))
