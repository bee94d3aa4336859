"""GradDrop on a toy problem: five sine losses that share one weight.

    python examples/graddrop.py

Their sum has many poor local minima, in which the losses pull against each other and cancel. Under GradDrop
they do not cancel, and the weight moves on. Each of 200 independent weights starts somewhere else.
"""

import numpy as np

import accel_opt as ao
from accel_opt.backprop import grad_drop
from accel_opt.graph import RandomStream, T, lib

FREQUENCIES, PHASES = np.float32([1, 1.5, 2, 2.5, 5]), np.float32([0, 0.2, 0.4, 0.6, 0.8])
WEIGHTS, STEPS = 200, 2000


def train(leak: float) -> None:
    w = lib.shared(np.linspace(-10, 10, WEIGHTS, dtype="float32"), "w")
    frequencies = T.fvector("frequencies")
    losses = [(T.sin(frequencies[i] * w + phase) + 1).sum() for i, phase in enumerate(PHASES)]
    loss, mean_mask = grad_drop(w, losses, leaks=leak, stream=RandomStream(0), sum_over_batch=False, keep_norm=False)
    optimizer = ao.A2cOptimizer(0.2, update_method="sgd")
    optimizer.initialize([frequencies], loss, [mean_mask], [w], lr_mult=ao.schedules.linear(steps=STEPS))
    values, _ = optimizer.optimize_many([np.tile(FREQUENCIES, (STEPS, 1))])
    (kept,) = optimizer.evaluate_constraints([FREQUENCIES])
    print(f"leak {leak}: mean loss {values[0] / WEIGHTS:.2f} -> {values[-1] / WEIGHTS:.2f}, mean mask {kept:.2f}")


if __name__ == "__main__":
    train(leak=1)  # The ordinary gradient.
    train(leak=0)
