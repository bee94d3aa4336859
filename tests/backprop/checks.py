"""What the tests of this package share. The oracle is jax.grad, given the masks that the graph drew."""

import functools

import jax
import numpy as np
import pytest

from accel_opt.graph import RandomStream, lib


def normal(rng, *shape, scale=1.0):
    return (scale * rng.normal(size=shape)).astype("float32")


def weights(rng, *shape, gain=1.0):
    return lib.shared(normal(rng, *shape, scale=gain * shape[0] ** -0.5))


def values_of(params):
    return [param.get_value() for param in params]


def assert_close(results, expected, tolerance=1e-5):
    """Each array is within ``tolerance`` of its twin, relative to the twin's norm, which must not be 0."""
    for position, (result, twin) in enumerate(zip(results, jax.tree.leaves(expected), strict=True)):
        assert result.shape == twin.shape
        error = np.linalg.norm(result - np.asarray(twin)) / np.linalg.norm(twin)
        assert error <= tolerance, f"array {position} is off by {error:.1e}"


def value_and_gradients(function, *arguments, **constants):
    differentiated = jax.value_and_grad(functools.partial(function, **constants), range(len(arguments)))
    return jax.jit(differentiated)(*arguments)


class Dropout:
    """Remembers its masks, so that a test can ask for them."""

    def __init__(self, seed=0):
        self.stream, self.masks = RandomStream(seed), []

    def __call__(self, x):
        self.masks.append(self.stream.binomial(1, 0.75, size=[x.shape[a] for a in range(x.ndim)]).astype("float32"))
        return x * self.masks[-1]


@pytest.fixture(autouse=True)
def quick_compiles():
    """Skip LLVM's passes, which take most of these tests' time. XLA's own, which decide the memory, still run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
