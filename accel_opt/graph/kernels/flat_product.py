"""Products of a few rows and a large matrix on CPU, by the kernel in flat_product.cpp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import views
from accel_opt.graph.kernels import calling

# With up to so many rows, a product spends as long on fetching the matrix as on arithmetic.
_MOST_ROWS = 64
# Fewer columns would leave vectors part empty. The kernel counts in 32 bits.
_FEWEST_COLUMNS, _LONGEST = 64, 1 << 24


def suits(a: jax.Array, b: jax.Array) -> bool:
    return (
        a.dtype == b.dtype == np.float32
        and 1 < len(a) <= _MOST_ROWS
        and b.shape[1] >= _FEWEST_COLUMNS
        and max(b.shape) < _LONGEST
        and calling.is_allowed()
        and calling.library("flat_product") is not None
    )


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    origin, threads = views.origin_of(b), calling.threads_for(len(a) * b.size, b.shape[1] // _FEWEST_COLUMNS)
    numbers = [threads, len(a), *b.shape, origin.start, origin.transposed]
    kernel = functools.partial(calling.call, "flat_product", [(len(a), b.shape[1])], numbers)
    return calling.differentiable(kernel, jnp.dot, [a, b], [a, origin.vector])
