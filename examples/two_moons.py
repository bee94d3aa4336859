"""Fit a normalizing flow to two moons, and plot the data, the density and samples from it.

python examples/two_moons.py --out two_moons.png
"""

import argparse

import numpy as np
import scipy.special
from matplotlib.figure import Figure

import accel_opt as ao
from accel_opt.backprop import ActNorm, AffineCoupling, Flow, InvertibleLinear
from accel_opt.graph import RandomStream, T

BATCH, NOISE, STEPS_PER_CALL = 256, 0.1, 100
EXTENT = (-1.6, 2.6, -1.1, 1.6)


def arcs(angles: np.ndarray, lower: np.ndarray) -> np.ndarray:
    points = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    return np.where(lower[..., None], [1, 0.5] - points, points)


def moons(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return arcs(rng.uniform(0, np.pi, shape), rng.random(shape) < 0.5) + rng.normal(0, NOISE, (*shape, 2))


def true_log_density(points: np.ndarray) -> np.ndarray:
    """The data are a mixture of Gaussians along the arcs, so the best possible loss is known."""
    centres = arcs(np.repeat(np.arange(0.5, 100) * np.pi / 100, 2), np.arange(200) % 2 == 1)
    squares = ((points[:, None] - centres) ** 2).sum(axis=2)
    return scipy.special.logsumexp(-squares / (2 * NOISE**2), axis=1) - np.log(len(centres) * 2 * np.pi * NOISE**2)


def main(steps: int, depth: int, out: str) -> None:
    rng, layers = np.random.default_rng(0), []
    for _ in range(depth):
        layers += [ActNorm(2), InvertibleLinear(2, rng=rng)]
        layers += [AffineCoupling(2, rng=rng, hidden=[32, 32], flip=flip) for flip in (False, True)]
    flow, x = Flow(layers), T.fmatrix("x")
    flow.layers[0].initialize(moons(rng, 4096))  # The later ones already get standardized data.

    optimizer = ao.A2cOptimizer(1e-2, update_method="adam", grad_norm_clip=5)
    optimizer.initialize([x], flow.loss(x), None, flow, lr_mult=ao.schedules.linear(steps=steps))
    for done in range(STEPS_PER_CALL, steps + 1, STEPS_PER_CALL):
        losses, _ = optimizer.optimize_many([moons(rng, STEPS_PER_CALL, BATCH)])
        if done % 500 == 0:
            print(f"step {done}: loss {losses.mean():.3f}")

    xs, ys = np.linspace(*EXTENT[:2], 160), np.linspace(*EXTENT[2:], 100)
    grid = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    data, log_prob = moons(rng, len(grid)), ao.compile_function([x], flow.log_prob(x))
    density = np.exp(log_prob(grid)).reshape(len(ys), len(xs))
    samples = ao.compile_function([], flow.sample((3000, 2), stream=RandomStream(0)))()
    print(f"held-out loss {-log_prob(data).mean():.3f}, best possible {-true_log_density(data).mean():.3f}")
    print(f"mass within the plot {density.sum() * (xs[1] - xs[0]) * (ys[1] - ys[0]):.3f}")

    figure = Figure(figsize=(12, 3), layout="constrained")
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    axes[0].scatter(*data[: len(samples)].T, s=2)
    axes[1].imshow(density, origin="lower", extent=EXTENT)
    axes[2].scatter(*samples.T, s=2)
    for panel, title in zip(axes, ["Data", "The flow's density", "The flow's samples"], strict=True):
        panel.set(title=title, xlim=EXTENT[:2], ylim=EXTENT[2:], aspect="equal")
    figure.savefig(out)
    print(f"wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--depth", type=int, default=4, help="groups of four layers")
    parser.add_argument("--out", default="two_moons.png")
    options = parser.parse_args()
    main(options.steps, options.depth, options.out)
