"""Small problems for the optimizers' tests."""

import jax.numpy as jnp
import numpy as np

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib


class Regression:
    """A two-layer net with 26 parameters, as a graph and as a JAX function."""

    def __init__(self, seed=0, dtype="float32", names=("w1", "b1", "w2", "b2")):
        rng = np.random.default_rng(seed)
        self.initial = [rng.normal(size=shape).astype(dtype) for shape in [(3, 5), (5,), (5,), ()]]
        self.params = [lib.shared(value.copy(), name) for value, name in zip(self.initial, names, strict=True)]
        w1, b1, w2, b2 = self.params
        self.inputs = x, y = T.matrix("x", dtype=dtype), T.vector("y", dtype=dtype)
        self.errors = T.tanh(x @ w1 + b1) @ w2 + b2 - y
        self.loss = T.mean(self.errors**2)

    def get_params(self, trainable=False):
        assert trainable
        return self.params

    def values(self):
        return flat(param.get_value() for param in self.params)

    def optimizer(self, rate=0.05, kind=ao.A2cOptimizer, lr_mult=1, **options):
        optimizer = kind(rate, **options)
        optimizer.initialize(self.inputs, self.loss, None, self, lr_mult=lr_mult)
        return optimizer

    @staticmethod
    def jax_loss(params, x, y):
        w1, b1, w2, b2 = params
        return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def batches(count, rows=12):
    rng = np.random.default_rng(1)
    return [
        [rng.normal(size=(rows, 3)).astype("float32"), rng.normal(size=rows).astype("float32")] for _ in range(count)
    ]


def linear(rate=1.0, size=(), lr_mult=1, **options):
    """A parameter at 0, and an optimizer whose gradient is the mean of the array passed to it."""
    w, g = lib.shared(np.zeros(size, "float32"), "w"), T.fvector("g")
    optimizer = ao.A2cOptimizer(rate, **{"update_method": "sgd"} | options)
    optimizer.initialize([g], w.sum() * g.mean(), None, [w], lr_mult=lr_mult)
    return w, optimizer


def restless(kind=ao.A2cOptimizer, noise_seed=0, **options):
    """A loss that draws noise, and keeps a running mean and the latest rows. Returns those, with the parameter."""
    w, mean, x = lib.shared(np.zeros(2, "float32"), "w"), lib.shared(np.zeros(2), "mean"), T.fmatrix()
    latest = lib.shared(np.zeros((2, 2), "float32"), "latest")
    centre = x.mean(dtype="float64").astype("float32")  # Exact, however XLA rounds a division.
    mean.default_update, latest.default_update = (mean + x.mean(axis=0)) / 2, x[-2:] - centre
    noise = RandomStream(noise_seed).normal(size=x.shape, dtype="float32")
    optimizer = kind(0.1, **{"update_method": "sgd"} | options)
    optimizer.initialize([x], ((x + noise - mean - latest.sum() - w) ** 2).mean(), None, [w])
    return optimizer, w, mean, latest


def lasagne_momentum(grads, params, learning_rate, momentum=0.9):
    updates = {}
    for grad, param in zip(grads, params, strict=True):
        velocity = lib.shared(np.zeros_like(param.get_value()))
        updates[velocity] = momentum * velocity + grad
        updates[param] = param - learning_rate * updates[velocity]
    return updates
