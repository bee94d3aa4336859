"""A gradient as a few pieces of the flat vector, which spares a pass over memory to join them.

On one core that makes the step of a large dense net at a small batch up to a quarter faster.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from accel_opt.graph import cpu
from accel_opt.optim.rule import Applied, Step, keep_if
from accel_opt.optim.rules import ElementwiseRule

# A part of so many elements is a piece by itself. The smaller ones between two such are joined.
_LARGE_PART = 1 << 18
_MOST_LARGE_PARTS = 16
_Tree = TypeVar("_Tree")


def are_written_in_place() -> bool:
    """By ``apply``. Older XLA does not do that, and none does it on several threads."""
    return jax.__version_info__ >= (0, 10) and cpu.is_narrow()


def _pay(parts: Sequence[jax.Array]) -> bool:
    """Each takes time to compile."""
    return cpu.in_use() and 0 < sum(part.size >= _LARGE_PART for part in parts) <= _MOST_LARGE_PARTS


@dataclasses.dataclass(frozen=True)
class Piece:
    start: jax.Array
    values: jax.Array

    def read(self, whole: _Tree) -> _Tree:
        """This piece of a vector, or of each vector in a rule's state."""
        return jax.tree.map(lambda x: jax.lax.dynamic_slice(x, [self.start], self.values.shape) if x.ndim else x, whole)

    def write(self, whole: _Tree, own: _Tree) -> _Tree:
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice(x, y, [self.start]) if x.ndim else y, whole, own)


# By id, as tracers cannot be hashed.
_pieces: dict[int, list[Piece]] = {}


def remember(vector: jax.Array, parts: Sequence[jax.Array]) -> jax.Array:
    """``vector`` is the parts joined. If it reaches the update untouched, that reads the parts, and XLA never joins."""
    if isinstance(vector, jax.core.Tracer) and _pay(parts):
        _pieces[id(vector)], start = [], 0
        weakref.finalize(vector, _pieces.pop, id(vector), None)
        for _, run in itertools.groupby(enumerate(parts), lambda item: item[1].size >= _LARGE_PART and item[0] + 1):
            values = jnp.concatenate([jnp.ravel(part) for _, part in run], dtype=vector.dtype)
            # Given a start that it knows, XLA reads by a plain slice, and no longer sees that it writes there too.
            hidden = jax.lax.optimization_barrier(jnp.asarray(start, jax.dtypes.canonicalize_dtype("uint64")))
            _pieces[id(vector)].append(Piece(hidden, values))
            start += len(values)
    return vector


def of(vector: jax.Array) -> list[Piece]:
    return _pieces.get(id(vector), [])


def apply(rule: ElementwiseRule, step: Step, cut: Sequence[Piece], gradients: Sequence[jax.Array]) -> Applied:
    theta, state = step.theta, step.state
    counts = {slot: value for slot, value in state.items() if not value.ndim}
    for piece, g in zip(cut, gradients, strict=True):
        before = piece.read(state | counts)
        state = piece.write(state, keep_if(step.ok, rule.accumulate(before, g), before))
    for piece, g in zip(cut, gradients, strict=True):  # Only now: XLA would copy a state read between two writes.
        own = piece.read(theta)
        moved = rule.moved(own, rule.direction(piece.read(state), g), step.rate, step.treatment)
        theta = piece.write(theta, keep_if(step.ok, moved, own))
    return Applied(theta, state, {}, step.fault)
