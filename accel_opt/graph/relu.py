"""Remembers, while a function is traced, which images are a ReLU's, written as ``switch(x > 0, x, 0)``.

A convolution that knows this adds the bias and rectifies as it reads, and its gradient masks and sums as it writes. XLA
would take a pass over memory for each of those. All images here have their channels last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.views import Notes


class Input(NamedTuple):
    """That of a ReLU: images plus a number for each channel."""

    images: jax.Array
    bias: Any = None

    def arrays(self) -> list[jax.Array]:
        return [self.images, jnp.zeros(self.images.shape[3], np.float32) if self.bias is None else self.bias.ravel()]


#: It computes a gradient anew, as 0 wherever that input is not above 0. It also gives each channel's sum of that.
Masking: TypeAlias = Callable[[Input], tuple[jax.Array, jax.Array]]

_biased: Notes[Input] = Notes()
#: Of ``x > 0``, its x.
_compared: Notes[jax.Array] = Notes()
rectified: Notes[Input] = Notes()
maskable: Notes[Masking] = Notes()
channel_sums: Notes[jax.Array] = Notes()


def _is_zero(value: Any) -> bool:
    return not isinstance(value, jax.Array) and np.size(value) == 1 and not np.any(value)


def _are_floats(images: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(images, jax.core.Tracer) and images.dtype == np.float32 and images.shape == shape


def follow(op: str, operands: Sequence[Any], result: Any) -> Any:
    """Returns the result of an elementwise op, or the same values from a kernel."""
    if op == "Add" and len(operands) == 2 and result.dtype == np.float32:
        for images, bias in (operands, operands[::-1]):
            if (
                _are_floats(images, result.shape)
                and bias.shape == (1, 1, 1, result.shape[3])
                and bias.dtype == np.float32
            ):
                return _biased.keep(result, Input(images, bias))
    if op == "GT" and _are_floats(operands[0], result.shape) and _is_zero(operands[1]):
        return _compared.keep(result, operands[0])
    if op != "Switch" or result.dtype != np.float32 or not _is_zero(operands[2]):
        return result
    if (x := _compared.get(operands[0])) is None or not _are_floats(operands[1], x.shape):
        return result
    given = _biased.get(x) or Input(x)
    if operands[1] is x:
        return rectified.keep(result, given)
    masking = maskable.get(operands[1])
    return channel_sums.keep(*masking(given)) if masking else result
