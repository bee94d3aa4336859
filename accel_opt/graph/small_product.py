"""Products of small matrices on CPU, by the kernel in small_product.cpp."""

import ctypes
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _native
from accel_opt.graph import cpu, views

# XLA's kernels win beyond so many multiplications, with a second core; beyond so many wasted on filling up a vector;
# and with a right operand of more elements, or with a transposed one, which has to be copied.
_MOST_WORK, _MOST_WASTE, _LARGEST, _LARGEST_TRANSPOSED = 1 << 22, 1 << 16, 1 << 17, 1 << 14
# The kernel's longest vector, and the widest band of columns that it copies into its scratch memory.
_LANES, _BAND = 16, 64
# Skipping zeros copies the right operand, which takes so many rows to repay. Its result has to stay in the cache.
_FEWEST_ROWS, _FEWEST_TERMS, _LARGEST_RESULT = 128, 32, 1 << 17


def _library() -> ctypes.CDLL | None:
    # GCC's tuning for AMD would fuse products and sums in some tiles and not in others.
    options = "-ffp-contract=fast", "--param=avoid-fma-max-bits=0"
    return _native.load(Path(__file__).with_suffix(".cpp"), "small_product", *options)


def is_built() -> bool:
    return _library() is not None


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
    return cpu.in_use() and jax.local_device_count() == 1 and is_built()  # XLA cannot divide a foreign call.


def skipping_pays() -> bool:
    """On this processor."""
    library = _library()
    return library is not None and bool(ctypes.c_int.in_dll(library, "skipping_pays").value)


def product(a: jax.Array, b: jax.Array, *, skip_zeros: bool = False) -> jax.Array:
    numbers, vectors = [len(b)], []
    for matrix in (a, b):
        origin = views.origin_of(matrix)
        numbers += [origin.start, *((1, len(matrix)) if origin.transposed else (matrix.shape[1], 1))]
        vectors.append(origin.vector)
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((len(a), b.shape[1]), (len(b), _BAND))]
    call = jax.ffi.ffi_call("accel_opt_small_product", results, vmap_method="sequential")

    @jax.custom_jvp
    def multiply(a: jax.Array, b: jax.Array, *vectors: jax.Array) -> jax.Array:
        return call(*vectors, np.array([*numbers, skip_zeros], np.int32))[0]

    # A foreign call has no derivative, and a user's program may ask for one.
    multiply.defjvp(lambda primals, tangents: jax.jvp(jnp.dot, primals[:2], tangents[:2]))
    return multiply(a, b, *vectors)
