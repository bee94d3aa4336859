"""What collectives provide. These are a lone process's."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

#: The fault that a collective leaves when it fails. ``raise_failure`` then has the cause.
FAILED = 1
#: What errors call a step's collectives.
NAME = "the gradient all-reduce"
_Tree = TypeVar("_Tree")


class Mean(NamedTuple):
    vector: jax.Array
    #: The sum of the ranks' notes.
    note: jax.Array
    residual: jax.Array | None
    fault: jax.Array


class Collectives:
    """The methods that take arrays can be traced, and every rank gets the same bits from them.

    Each takes a fault, an int32 that is 0 while all is well, and returns it. That also keeps them in order: XLA may
    run independent collectives in another order on each rank, which would deadlock.
    """

    size = 1
    #: Whether vectors travel rounded, and so have a residual.
    rounds = False
    #: Whether a call with collectives has to be waited for, within ``watching``.
    needs_watching = False
    #: Whether a function from ``jit`` is only fast if it is the same program on every rank.
    one_program = False
    #: Whether the same arithmetic may round differently on two ranks, as when each picks its kernels by timing them.
    may_round_apart = False
    #: The part of the vector that each rank owns.
    spans: list[slice]
    #: The length of this rank's chunk. It may be padded beyond its span.
    width: int

    def __init__(self, length: int) -> None:
        self.spans, self.width = [slice(0, length)], length

    def rank(self) -> int | jax.Array:
        return 0

    def total(self, values: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sum of every rank's values."""
        return values, fault

    def gather(self, values: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Every rank's values, along a new first axis."""
        mine = (jnp.arange(self.size) == self.rank()).reshape(-1, *[1] * values.ndim)
        return self.total(jnp.where(mine, values, 0), fault)

    def from_rank_0(
        self, compute: Callable[[], jax.Array], like: jax.Array, fault: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """What ``compute`` gives on rank 0. Ranks that share one program all run it, as they would only wait."""
        if isinstance(rank := self.rank(), int):
            return self.total(jnp.zeros_like(like) if rank else compute(), fault)
        return self.total(jnp.where(rank == 0, compute(), 0), fault)

    def mean(
        self,
        vector: jax.Array,
        scale: jax.Array,
        note: jax.Array,
        residual: jax.Array | None,
        fault: jax.Array,
        *,
        scatter: bool,
    ) -> Mean:
        """Σ scale·vector over the total weight, which is the note's first number; with ``scatter``, this rank's chunk.

        A scale of 0 masks the vector. A total weight of 0 gives zeros.
        """
        return Mean(per_weight(scaled(vector, scale), note), note, residual, fault)

    def own_chunk(self, vector: jax.Array) -> tuple[jax.Array, int | jax.Array]:
        """This rank's chunk, and where it starts."""
        own = self.spans[self.rank()]
        return vector[own], own.start

    def all_gather(self, chunk: jax.Array, old: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The vector of which each rank passes its chunk. If that fails, it is ``old``."""
        return chunk, fault

    def split(self, arrays: _Tree) -> _Tree:
        """If this process has several devices, divide the arrays among them along their first axis."""
        return arrays

    def join(self, arrays: _Tree) -> _Tree:
        """The arrays, whole on each of this process's devices."""
        return arrays

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """``jax.jit`` for a function that holds collectives. Call the result within ``watching``."""
        return jax.jit(function, **options)

    def jit_for_variables(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Its results are on this rank's first device, where the functions that read shared variables run."""
        return self.jit(function, **options)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Around a call with collectives, and the wait for its results."""
        return contextlib.nullcontext()

    def raise_failure(self) -> None:
        """Raise what made a collective fail, if one has since the last call."""

    def close(self) -> None:
        """Collective."""


def scaled(vector: jax.Array, scale: jax.Array) -> jax.Array:
    """What has scale 0 is masked out, as it may be stale or NaN."""
    return jnp.where(scale > 0, scale * vector, 0)


def per_weight(total: jax.Array, note: jax.Array) -> jax.Array:
    return total / jnp.where(note[0] > 0, note[0], 1)
