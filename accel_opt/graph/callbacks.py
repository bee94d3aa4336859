"""Arrays on their way to and from Python, in the middle of a compiled function.

They cross as bytes: a callback may run on a thread where JAX would narrow 64-bit values.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

# JAX copies a callback's operand of 100 KiB or more on its thread pool. On a rank with one core the callback may
# itself hold the pool's only thread, and would wait for that copy for ever.
_PIECE = 100_000


def to_pieces(x: jax.Array) -> list[jax.Array]:
    flat = x.ravel()
    if x.dtype.kind == "c":
        flat = jnp.stack([flat.real, flat.imag], axis=1)
    raw = flat.astype(np.uint8) if x.dtype.kind == "b" else jax.lax.bitcast_convert_type(flat, np.uint8)
    return jnp.split(raw.ravel(), list(range(_PIECE, raw.size, _PIECE)))


def from_pieces(pieces: Sequence[jax.Array], dtype: np.dtype) -> np.ndarray:
    """In the callback: the array, flat."""
    return np.concatenate(pieces).view(dtype)


def fetched(
    callback: Callable[..., jax.Array],
    function: Callable[..., np.ndarray],
    dtype: np.dtype,
    shape: Sequence[int],
    *operands: Sequence[jax.Array],
) -> jax.Array:
    """The array that ``function(*operands)`` returns, through one of JAX's kinds of ``callback``."""
    outline = jax.ShapeDtypeStruct((math.prod(shape) * dtype.itemsize,), np.uint8)
    raw = callback(lambda *given: np.asarray(function(*given), dtype).reshape(-1).view(np.uint8), outline, *operands)
    if dtype.kind != "c":
        return raw.view(dtype).reshape(shape)
    parts = raw.view(np.finfo(dtype).dtype)
    return jax.lax.complex(parts[::2], parts[1::2]).reshape(shape)
