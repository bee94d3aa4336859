"""Cuts a batch into minibatches. All ranks need the same number of them, whatever their shares of the rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T
from accel_opt.graph.library import Variable


class Minibatches(NamedTuple):
    """The arguments of ``learner.steps``."""

    arrays: list[jax.Array]
    picks: jax.Array | None
    weights: jax.Array


def shuffled(batch: Any, key: jax.Array, epochs: int, count: int) -> Minibatches:
    """``count`` minibatches for each epoch. ``batch`` is a named tuple of the loss's inputs, with ones in ``valid``.

    A batch that does not divide is padded with rows that are not valid, and weigh nothing.
    """
    rows = len(batch.valid)
    size = math.ceil(rows / count)
    if padding := size * count - rows:
        batch = jax.tree.map(lambda x: jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), "wrap"), batch)
        batch = batch._replace(valid=batch.valid.at[rows:].set(0))
    picks = _permutations(key, epochs, size * count).reshape(-1, size)
    weights = (picks < rows).sum(axis=1, dtype=np.float32) * batch.valid[0].size
    return Minibatches(jax.tree.leaves(batch), picks, weights)


def valid_mean(valid: Variable, each: Variable) -> Variable:
    """In a loss's graph: the mean of ``each`` without the padding."""
    return (valid * each).sum() / T.maximum(valid.sum(), 1)


def _permutations(key: jax.Array, count: int, length: int) -> jax.Array:
    """Sorting one array is five times faster than sorting one by another, so the index goes into the low bits.

    Rows that draw the same high bits stay in their order. Up to this length that touches only next neighbours.
    """
    if length > 1 << 16:
        return jax.vmap(lambda key: jax.random.permutation(key, length))(jax.random.split(key, count))
    low = np.uint32((1 << (length - 1).bit_length()) - 1)
    marked = jax.random.bits(key, (count, length), np.uint32) & ~low | jnp.arange(length, dtype=np.uint32)
    return (jax.lax.sort(marked, is_stable=False) & low).astype(np.int32)
