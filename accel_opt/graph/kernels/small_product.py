"""Products of small matrices on CPU, by the kernel in small_product.cpp."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu, views
from accel_opt.graph.kernels import calling

# XLA's kernels win beyond so many multiplications, with a second core; beyond so many wasted on filling up a vector;
# and with a right operand of more elements, or with a transposed one, which has to be copied.
_MOST_WORK, _MOST_WASTE, _LARGEST, _LARGEST_TRANSPOSED = 1 << 22, 1 << 16, 1 << 17, 1 << 14
# The kernel's longest vector, and the widest band of columns that it copies into its scratch memory.
_LANES, _BAND = 16, 64
# Skipping zeros copies the right operand, which takes so many rows to repay. Its result has to stay in the cache.
_FEWEST_ROWS, _FEWEST_TERMS, _LARGEST_RESULT = 128, 32, 1 << 17


def is_built() -> bool:
    return calling.library("small_product") is not None


def suits(a: jax.Array, b: jax.Array) -> bool:
    """A product with a single row, column or term is better left to XLA, which fuses it with its neighbours."""
    (rows, inner), columns = a.shape, b.shape[1]
    return (
        a.dtype == b.dtype == np.float32
        and inner == len(b)
        and min(rows, inner, columns) > 1
        and a.size * columns <= _MOST_WORK
        and a.size * (-columns % _LANES) <= _MOST_WASTE
        and b.size <= (_LARGEST_TRANSPOSED if views.origin_of(b).transposed else _LARGEST)
        and _is_usable()
    )


def suits_skipping(a: jax.Array, b: jax.Array) -> bool:
    """Whether to skip the zeros of ``a``, if about half of it is zero. That takes two thirds of the time."""
    (rows, inner), columns = a.shape, b.shape[1]
    return (
        a.dtype == b.dtype == np.float32
        and _FEWEST_TERMS <= inner == len(b)
        and rows >= _FEWEST_ROWS
        and 0 < rows * columns <= _LARGEST_RESULT
        and 8 * (-columns % _BAND) <= columns
        and (a.size * columns <= _MOST_WORK or cpu.is_narrow())
        and _is_usable()
        and skipping_pays()
    )


def _is_usable() -> bool:
    return calling.is_allowed() and is_built()


def skipping_pays() -> bool:
    """On this processor."""
    library = calling.library("small_product")
    return library is not None and bool(ctypes.c_int.in_dll(library, "skipping_pays").value)


def product(a: jax.Array, b: jax.Array, *, skip_zeros: bool = False) -> jax.Array:
    numbers, vectors = [len(b)], []
    for matrix in (a, b):
        origin = views.origin_of(matrix)
        numbers += [origin.start, *((1, len(matrix)) if origin.transposed else (matrix.shape[1], 1))]
        vectors.append(origin.vector)
    shapes = (len(a), b.shape[1]), (len(b), _BAND)
    kernel = functools.partial(calling.call, "small_product", shapes, [*numbers, skip_zeros])
    return calling.differentiable(kernel, jnp.dot, [a, b], vectors)
