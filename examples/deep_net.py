"""Train one deep residual net with dropout in three ways, which take the same steps and differ in memory.

    python examples/deep_net.py

`python -m benchmarks.memory` measures how much each saves.
"""

import argparse
import math
from collections.abc import Callable

import numpy as np

import accel_opt as ao
from accel_opt.backprop import recompute_grad, reversible_stack
from accel_opt.graph import RandomStream, T

WIDTH, BATCH, STEPS = 16, 64, 300


def train(method: str, depth: int) -> np.ndarray:
    rng, stream = np.random.default_rng(0), RandomStream(0)
    entry, head = ao.nn.Dense(2, WIDTH, rng=rng, gain=2), ao.nn.Dense(WIDTH, 1, rng=rng)
    layers = [ao.nn.Dense(WIDTH, WIDTH, rng=rng, gain=depth**-0.5) for _ in range(2 * depth)]

    def branch(layer: ao.nn.Dense) -> Callable:
        return lambda h: layer(T.tanh(h) * stream.bernoulli(0.95, size=(BATCH, WIDTH)).astype("float32"))

    def through(blocks: list, h1: T.TensorVariable, h2: T.TensorVariable) -> tuple:
        for f, g in blocks:
            h1 = h1 + f(h2)
            h2 = h2 + g(h1)
        return h1, h2

    blocks = [(branch(f), branch(g)) for f, g in zip(layers[::2], layers[1::2], strict=True)]
    x, y = T.fmatrix("x"), T.fvector("y")
    h1 = h2 = entry(x)
    if method == "plain":
        h1, h2 = through(blocks, h1, h2)
    elif method == "recompute":
        for start in range(0, depth, length := math.isqrt(depth)):
            h1, h2 = recompute_grad(through)(blocks[start : start + length], h1, h2)
    else:
        h1, h2 = reversible_stack(blocks, h1, h2)

    optimizer = ao.A2cOptimizer(3e-3, update_method="adam")
    params = [param for layer in [entry, *layers, head] for param in layer.get_params()]
    optimizer.initialize([x, y], ((head(h1 + h2)[:, 0] - y) ** 2).mean(), None, params)
    points = rng.uniform(-2, 2, (STEPS, BATCH, 2))
    return optimizer.optimize_many([points, np.sin(points.prod(axis=2))])[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--depth", type=int, default=4, help="blocks")
    depth = parser.parse_args().depth
    for method in ("plain", "recompute", "reversible"):
        losses = train(method, depth)
        print(f"{method:>10}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
