"""Random keys that are counted, not hashed. On a CPU each hashing is a loop of some fifty kernels.

Threefry gives unrelated draws for any two keys that differ. A round's key is a stream's two words, with the count of
steps laid over them. So no random state is kept, or has to be saved. Keys travel as their words, in numpy or JAX, since
a typed key is slow to pass in and out of a compiled call.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# The count of steps takes the second word, and so many bits of the first.
_COUNTER_BITS = 12
_NEXT = np.array([1 << _COUNTER_BITS, 0], np.uint32)


def counters(steps: np.ndarray) -> np.ndarray:
    """Two words for each count."""
    return np.stack(np.divmod(steps, 2**32), axis=-1).astype(np.uint32)


def typed(words: ArrayLike) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def nth(words: jax.Array, number: jax.Array | np.ndarray | int) -> jax.Array:
    """A further key of the same round, for each number below 2²⁰ − 1. Only a round's own key has such."""
    return words ^ (_NEXT * (number + 1)).astype(np.uint32)


def several(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """So many typed keys of the same round."""
    if (count := math.prod(shape)) >= 1 << (32 - _COUNTER_BITS):
        return jax.random.split(typed(words), shape)
    return typed(nth(words, np.arange(count).reshape(*shape, 1)))
