"""JAX keys that are counted, not hashed. On a CPU each hashing is a loop of some fifty kernels.

Threefry gives unrelated draws for any two keys that differ. A round's key is a stream's two words, with the count of
steps laid over them. So no random state is kept, or has to be saved.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

# The count of steps takes the second word, and so many bits of the first.
_COUNTER_BITS = 12


def counters(steps: np.ndarray) -> np.ndarray:
    """Two words for each count."""
    return np.stack(np.divmod(steps, 2**32), axis=-1).astype(np.uint32)


def round_keys(words: jax.Array | np.ndarray, counter: jax.Array | np.ndarray) -> jax.Array:
    return jax.random.wrap_key_data(words ^ counter, impl="threefry2x32")


def nth_key(key: jax.Array, number: jax.Array | np.ndarray | int) -> jax.Array:
    """A further key of the same round, for each number below 2²⁰ − 1. Only a round's own key has such."""
    marks = (jnp.asarray(number, np.uint32) + 1) << _COUNTER_BITS
    return round_keys(jax.random.key_data(key), jnp.stack([marks, jnp.zeros_like(marks)], axis=-1))


def several_keys(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    numbers = np.arange(math.prod(shape)).reshape(shape)
    return nth_key(key, numbers) if numbers.size < 1 << (32 - _COUNTER_BITS) else jax.random.split(key, shape)
