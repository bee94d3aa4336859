"""K-FAC beside Adam, on a small conv net that tells which way a noisy bar points.

    python examples/kfac.py
    mpirun -n 2 python examples/kfac.py

Each rank draws its own batches. The optimizer averages their gradients and their factor statistics.
"""

import argparse

import numpy as np

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import RandomStream, T

SIZE, CLASSES, BATCH = 12, 8, 128


def bars(rng: np.random.Generator, count: int) -> list[np.ndarray]:
    """Images of a bar near the centre, and which of the angles it has."""
    labels = rng.integers(CLASSES, size=count)
    angle = (labels * np.pi / CLASSES)[:, None, None]
    rows, columns = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
    distance = rows * np.cos(angle) + columns * np.sin(angle) - rng.uniform(-3, 3, (count, 1, 1))
    return [(np.exp(-(distance**2)) + rng.normal(0, 0.3, distance.shape))[:, None], labels]


def train(method: str, steps: int) -> tuple[float, float]:
    """The loss and the accuracy on fresh images."""
    rng, rank = np.random.default_rng(0), ao.world().rank
    conv = nn.Conv(1, 8, 4, stride=2, rng=rng, name="conv")
    hidden, head = nn.Dense(8 * 5 * 5, 32, rng=rng, name="hidden"), nn.Dense(32, CLASSES, rng=rng, name="head")
    layers = [conv, hidden, head]
    params = [param for layer in layers for param in layer.get_params()]

    images, labels = T.ftensor4("images"), T.ivector("labels")
    features = T.tanh(conv(images)).reshape((images.shape[0], -1))
    prediction = nn.Categorical(head(T.tanh(hidden(features))))
    loss = -prediction.log_prob(labels).mean()

    if method == "K-FAC":
        optimizer = ao.KfacOptimizer(0.25, clip_kl=0.1, damping=0.001, rho=0.9, kfac_update=5)
        # The factors come from labels that the model draws itself, and not from the true ones.
        sampled = nn.fisher_loss(prediction, noise=RandomStream(rank))
        optimizer.initialize([images, labels], loss, None, params, fisher_loss=sampled, layers=layers)
    else:
        optimizer = ao.A2cOptimizer(0.01, update_method="adam")
        optimizer.initialize([images, labels], loss, None, params)

    data = np.random.default_rng([1, rank])
    with optimizer:
        for _ in range(steps):
            optimizer.optimize(bars(data, BATCH))
    accuracy = T.eq(prediction.log_probs.argmax(axis=1), labels).mean()
    return tuple(ao.compile_function([images, labels], [loss, accuracy])(*bars(np.random.default_rng(2), 2000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    for method in ("Adam", "K-FAC"):
        loss, accuracy = train(method, steps)
        if ao.world().rank == 0:
            print(f"{method} after {steps} steps: loss {loss:.3f}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
