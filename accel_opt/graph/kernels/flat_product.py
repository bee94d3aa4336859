"""The products of a wide layer at a small batch on CPU, by the kernel in flat_product.cpp."""

import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import views
from accel_opt.graph.kernels import calling

# With up to so many rows in a batch, XLA's copies of the large matrix cost more than its kernels gain.
_LARGEST_BATCH = 384
# Fewer columns would leave vectors part empty. The kernel counts in 32 bits.
_FEWEST_COLUMNS, _LONGEST = 64, 1 << 22


class _Kind(enum.IntEnum):
    BY_MATRIX = 0
    BY_TRANSPOSED = 1
    OUTER = 2


def suits(a: jax.Array, b: jax.Array, batch: int) -> bool:
    return (
        a.dtype == b.dtype == np.float32
        and a.shape[1] == len(b)
        and 1 < batch <= _LARGEST_BATCH
        and b.shape[1] >= _FEWEST_COLUMNS
        and max(*a.shape, *b.shape) < _LONGEST
        and calling.is_allowed()
        and calling.library("flat_product") is not None
    )


def by_weights(a: jax.Array, b: jax.Array, *, skip_zeros: bool) -> jax.Array:
    """a·b, where b is the large one."""
    origin = views.origin_of(b)
    kind = _Kind.BY_TRANSPOSED if origin.transposed else _Kind.BY_MATRIX
    return _product(kind, a, b, [a, origin.vector], origin.start, skip_zeros)


def weight_gradient(a: jax.Array, b: jax.Array) -> jax.Array:
    """a·b, where the result is the large one."""
    return _product(_Kind.OUTER, a, b, [a.T, b], 0, False)


def _product(kind: _Kind, a: jax.Array, b: jax.Array, arrays: list[jax.Array], start: int, skips: bool) -> jax.Array:
    threads = calling.threads_for(len(a) * b.size, b.shape[1] // _FEWEST_COLUMNS)
    numbers = [kind, threads, len(a), *b.shape, start, skips]
    kernel = functools.partial(calling.call, "flat_product", [(len(a), b.shape[1])], numbers)
    return calling.differentiable(kernel, jnp.dot, [a, b], arrays)
