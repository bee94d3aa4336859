"""Finds out, within the sum between ranks, whether batches that count by their rows are alike in all else.

If they are not, the rows may be steps in time and not samples, and only the user knows what a batch weighs.
"""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# Digits this small have squares that float32 sums exactly.
_DIGITS, _BITS = 4, 5
MARK_LENGTH = 1 + 2 * _DIGITS


def mark_of(arrays: Sequence[jax.Array], dtype: np.dtype) -> np.ndarray:
    """A count of 1, the digits of a checksum of the shapes beyond the first axis, and their squares."""
    checksum = zlib.crc32(repr([getattr(array, "shape", ())[1:] for array in arrays]).encode())
    digits = np.array([(checksum >> _BITS * place) % (1 << _BITS) for place in range(_DIGITS)])
    return np.array([1, *digits, *digits**2], dtype)


def differ(total: jax.Array) -> jax.Array:
    """Whether the marks that add up to ``total`` are not all the same: then a digit has a variance."""
    count, digits, squares = jnp.split(total.astype(np.uint32), [1, 1 + _DIGITS])
    return (count * squares != digits * digits).any()
