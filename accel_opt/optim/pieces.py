"""A gradient as a few pieces of the flat vector, which spares a pass over memory to join them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu

# A part of so many elements is a piece by itself. The smaller ones between two such are joined.
_LARGE_PART = 1 << 18
_MOST_LARGE_PARTS = 16


def pay(parts: Sequence[Any]) -> bool:
    """Older XLA does not write a piece in place, none does it on several threads, and each takes time to compile."""
    large = sum(part.size >= _LARGE_PART for part in parts)
    return 0 < large <= _MOST_LARGE_PARTS and jax.__version_info__ >= (0, 10) and cpu.is_narrow()


@dataclasses.dataclass(frozen=True)
class Piece:
    start: Any
    values: Any

    def read(self, whole: Any) -> Any:
        """This piece of a vector, or of each vector in a rule's state."""
        return jax.tree.map(lambda x: jax.lax.dynamic_slice(x, [self.start], self.values.shape) if x.ndim else x, whole)

    def write(self, whole: Any, own: Any) -> Any:
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice(x, y, [self.start]) if x.ndim else y, whole, own)


def of(parts: Sequence[Any], dtype: np.dtype) -> list[Piece]:
    pieces, start = [], 0
    for _, run in itertools.groupby(enumerate(parts), lambda item: item[0] if item[1].size >= _LARGE_PART else None):
        values = jnp.concatenate([jnp.ravel(part) for _, part in run], dtype=dtype)
        # Given a start that it knows, XLA reads by a plain slice, and no longer sees that it writes the same place.
        pieces.append(Piece(jax.lax.optimization_barrier(jnp.uint64(start)), values))
        start += len(values)
    return pieces
