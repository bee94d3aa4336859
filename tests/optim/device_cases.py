"""What a process with four devices does for test_uneven.py."""

import re

import jax
import numpy as np

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib
from tests.optim.problems import Regression, batches, linear
from tests.optim.uneven_cases import steps
from tests.ranks import message_of
from tests.rl.driving import everything, make, run


def case_steps(_):
    return steps(ao.Single(devices=4))


def case_whole_batch(_):
    """A loss that is no mean over rows: it centres the batch, draws noise, and sums. Its variables are on the host."""
    found = []
    for devices in (1, 4):
        w, x = lib.shared(np.ones(3, "float32")), T.fmatrix()
        noisy = x - x.mean(axis=0) + RandomStream(0).normal(size=x.shape, dtype="float32")
        optimizer = ao.PpoOptimizer(0.1, minibatch_size=5, seed=0, strategy=ao.Single(devices=devices))
        optimizer.initialize([x], T.square(noisy @ w).sum(), None, [w])
        losses, _ = optimizer.optimize(batches(1, 10)[0][:1])
        found.append([*losses, *w.get_value(), ao.compile_function([], w.sum())()])
    return found


def hidden_rows(compiled):
    return sorted({int(rows) for rows in re.findall(r"f32\[(\d+),5\]\S* tanh\(", compiled.as_text())})


def case_division(_):
    """The rows of the hidden layer that a device computes, of a batch of 26."""
    problem, optimizer = Regression(), ao.DqnOptimizer(0.1, strategy=ao.Single(devices=4))
    optimizer.initialize(problem.inputs, problem.loss, problem, problem.errors)
    pure = optimizer.learner()
    state, _ = pure.step(pure.init(), batches(1, 2)[0])
    return hidden_rows(jax.jit(pure.step).lower(state, batches(1, 26)[0]).compile())


def case_too_many(_):
    return message_of(lambda: linear(strategy=ao.Single(devices=5)))


def case_rounds(_):
    agent = {"name": "dqn", "prioritized": True, "learning_starts": 30, "train_every": 6, "batch_size": 6}
    found = {}
    for devices in (1, 4):
        sections = {"devices": devices, "optimizer": {"learning_rate": 0.05, "update_method": "sgd"}}
        options = {"count": 7, "kwargs": {"wind": 0.3}, "normalize_observations": True}
        driver = make(
            "Ledge", agent | {"replay_size": 140}, {"hidden": [5]}, on_device=True, sections=sections, **options
        )
        updates = [int(run(driver, 6)[0].updates[-1]) for _ in range(2)]
        found[devices] = [
            *updates,
            *np.hstack([np.ravel(x) for x in jax.tree.leaves(everything(driver)) if x.dtype.kind != "U"]),
        ]
    arguments = driver.arguments(np.bool_(True), *driver._plans(0, 1))
    program = jax.jit(driver.trace_rounds, out_shardings=driver.state.learner.params.sharding)
    return found | {"rows": hidden_rows(program.lower(*arguments).compile())}
