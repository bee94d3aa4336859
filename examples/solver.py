"""Fit a curve with a Solver, save the parameters by name, and refit only the head to another curve.

python examples/solver.py
"""

import tempfile
from pathlib import Path

import numpy as np

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T

STEPS = 2000


def main() -> None:
    rng = np.random.default_rng(0)
    trunk, head = nn.Dense(1, 32, rng=rng, name="trunk"), nn.Dense(32, 1, rng=rng, name="head")
    x, y = T.fmatrix("x"), T.fmatrix("y")
    loss = T.mean((head(T.tanh(trunk(x))) - y) ** 2)
    error = ao.compile_function([x, y], loss)
    points = np.linspace(-3, 3, 64)[:, None]
    sine, cosine = [points, np.sin(points)], [points, np.cos(points)]

    solver = ao.Solver([x, y], loss, "adam", 0.03, lr_policy=ao.schedules.cosine(steps=STEPS), weight_decay=1e-6)
    for _ in range(STEPS):
        solver.step(sine)
    print(f"sine, all parameters trained: error {error(*sine):.6f}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sine.safetensors"
        ao.save_parameters(path, solver.parameters)

        head_only = solver.derive(vars_to_opt=head)
        for _ in range(STEPS):
            head_only.step(cosine)
        print(f"cosine, the head alone refitted: error {error(*cosine):.6f}")

        # The trunk has not moved, so the saved head is enough to bring the sine back.
        names = ao.load_parameters(path, head)
        print(f"sine, with {' and '.join(names)} loaded: error {error(*sine):.6f}")


if __name__ == "__main__":
    main()
