"""Finds out, by a sum between ranks, whether all have the same of something: shapes, or parameters."""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# Digits this small have squares that float32 sums exactly.
_DIGITS, _BITS = 4, 5
LENGTH = 1 + 2 * _DIGITS


def _mark(checksum: jax.Array | np.uint32, dtype: np.dtype) -> jax.Array:
    """A count of 1, the checksum's digits, and their squares."""
    digits = (checksum >> _BITS * np.arange(_DIGITS, dtype=np.uint32)) % (1 << _BITS)
    return jnp.concatenate([np.ones(1), digits, digits**2], dtype=dtype)


def of_shapes(arrays: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """Of those beyond the first axis. Where they differ, rows may be steps in time, and are no batch's weight."""
    return _mark(np.uint32(zlib.crc32(repr([getattr(array, "shape", ())[1:] for array in arrays]).encode())), dtype)


def of_values(vector: jax.Array) -> jax.Array:
    terms = checksum_terms(vector)
    return _mark(jnp.sum(terms, dtype=terms.dtype) >> (8 * terms.dtype.itemsize - _BITS * _DIGITS), vector.dtype)


def checksum_terms(vector: jax.Array) -> jax.Array:
    """Odd multipliers are invertible modulo a power of 2, so a change to any one value always shows in their sum."""
    kind = np.dtype(f"u{vector.dtype.itemsize}")
    terms = jax.lax.bitcast_convert_type(vector, kind) * (2 * jnp.arange(len(vector), dtype=kind) + 1)
    terms ^= terms >> (4 * kind.itemsize)  # Or two flipped signs would cancel.
    return terms * kind.type(0x9E3779B97F4A7C15 >> (64 - 8 * kind.itemsize) | 1)


def differ(total: jax.Array) -> jax.Array:
    """Whether the marks that add up to ``total`` are not all the same: then a digit has a variance."""
    count, digits, squares = jnp.split(total.astype(np.uint32), [1, 1 + _DIGITS])
    return (count * squares != digits * digits).any()
