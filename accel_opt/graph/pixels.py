"""Remembers, while a function is traced, which float images are made from bytes, and how.

A convolution that knows this reads the bytes. Nothing else needs the floats then, and XLA never makes them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.views import Notes

_SHIFTED, _SCALED, _OFFSET, _CLIPPED = range(1, 5)


@dataclasses.dataclass(frozen=True)
class Pixels:
    """(source − shift) · scale / divisor + offset, between two limits. All but the source are alike for each image."""

    source: jax.Array
    shift: Any = 0
    scale: Any = 1
    divisor: Any = 1
    offset: Any = 0
    limits: Sequence[Any] = (-np.inf, np.inf)
    #: The last of those steps that has been taken. They are followed only in this order, so that rounding is kept.
    step: int = 0

    def factor(self) -> jax.Array:
        return jnp.asarray(self.scale, np.float32) / jnp.asarray(self.divisor, np.float32)


_notes: Notes[Pixels] = Notes()


def source_of(images: Any) -> Pixels | None:
    if isinstance(images, jax.core.Tracer) and images.dtype in (np.uint8, np.bool_):
        return Pixels(images)
    return _notes.get(images)


def follow(op: str, operands: Sequence[Any], result: Any) -> Any:
    """Returns the result of an elementwise op, having noted whether it is still made from bytes."""
    if np.ndim(result) != 4 or result.dtype != np.float32:
        return result
    for position in (0, 1) if op in ("Mul", "Add") and len(operands) == 2 else (0,):
        before, others = source_of(operands[position]), [*operands[:position], *operands[position + 1 :]]
        is_alike = operands[position].shape == result.shape and all(x.shape[:1] in ((), (1,)) for x in others)
        if before and is_alike and (after := _after(before, op, others)):
            return _notes.keep(result, after)
    return result


def _after(pixels: Pixels, op: str, others: Sequence[Any]) -> Pixels | None:
    if op == "Cast":
        return pixels
    if op == "Clip" and pixels.step < _CLIPPED and all(limit.size == 1 for limit in others):
        return dataclasses.replace(pixels, limits=others, step=_CLIPPED)
    if len(others) != 1:
        return None
    if op == "Mul" and pixels.step < _SCALED:
        return dataclasses.replace(pixels, scale=others[0], step=_SCALED)
    if op in ("TrueDiv", "TrueDivide") and pixels.step < _SCALED:
        return dataclasses.replace(pixels, divisor=others[0], step=_SCALED)
    if op in ("Add", "Sub") and pixels.step < _OFFSET:
        added = others[0].astype(np.float32) * (1 if op == "Add" else -1)
        if pixels.step < _SHIFTED:
            return dataclasses.replace(pixels, shift=-added, step=_SHIFTED)
        return dataclasses.replace(pixels, offset=added, step=_OFFSET)
    return None
