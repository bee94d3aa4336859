"""The optimizers whose state dicts are in tests/fixtures/release_1. A change here no longer fits those files."""

import numpy as np

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T


def _network():
    rng = np.random.default_rng(0)
    layers = [nn.Dense(3, 4, rng=rng), nn.Dense(4, 2, rng=rng)]
    x, targets, noise = T.fmatrix("x"), T.fmatrix("targets"), T.fmatrix("noise")
    y = layers[1](T.tanh(layers[0](x)))
    params = [param for layer in layers for param in layer.get_params()]
    return [x, targets, noise], y, T.mean((y - targets) ** 2 + 0 * noise), layers, params


def kfac():
    """The draws for the Fisher matrix are an input, so that a step depends on no random stream."""
    inputs, y, loss, layers, params = _network()
    optimizer = ao.KfacOptimizer(0.1, cold_iter=2, kfac_update=3)
    fisher_loss = T.mean(y * inputs[2])  # It has the gradient of a Gaussian's log-likelihood at such a draw.
    optimizer.initialize(inputs, loss, None, params, fisher_loss=fisher_loss, layers=layers)
    return optimizer, params


def accumulating():
    inputs, _, loss, _, params = _network()
    optimizer = ao.A2cOptimizer(0.1, update_method="adam", strategy=ao.Sync(accumulate=2))
    optimizer.initialize(inputs, loss, None, params)
    return optimizer, params


def steps(optimizer, params, calls):
    """The parameters after each of these calls. The ranks share each batch of 8 rows."""
    world, values = ao.world(), []
    for call in calls:
        rows = np.sin(np.arange(56 * call, 56 * call + 56) ** 1.5).reshape(8, 7).astype(np.float32)
        optimizer.optimize(np.split(rows[world.rank :: world.size], [3, 5], axis=1))
        values.append(np.concatenate([param.get_value().ravel() for param in params]).tolist())
    return values
