"""Extra outputs, and updates of other shared variables, in the optimizer's own step."""

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib

ROWS = np.float32([[1, 2, 6], [3, 5, 10]])
SHAPES = {"w": (), "rate": (), "row": 2}


def averaging(kind=ao.A2cOptimizer, **options):
    """w moves half way to the batch's mean, and the target half way to where w was."""
    w, x = lib.shared(np.float32(1), "w"), T.fvector("x")
    target, total = lib.shared(np.float32(0), "target"), lib.shared(np.float32(0), "total")
    optimizer = kind(0.5, update_method="sgd", **options)
    extras = {
        "outputs": {"errors": x - w, "total": total},
        "updates": {target: (target + w) / 2, total: total + x.sum()},
    }
    optimizer.initialize([x], T.mean((x - w) ** 2) / 2, None, [w], **extras)
    return optimizer, lambda: [variable.get_value() for variable in (w, target, total)]


def by_optimize(optimizer, **options):
    extras = [optimizer.optimize([row], **options)[2] for row in ROWS]
    return {key: [each[key] for each in extras] for key in extras[0]}


def by_learner(optimizer):
    pure = optimizer.learner()
    state, (_, _, extras) = jax.lax.scan(lambda state, row: pure.step(state, [row]), pure.init(), ROWS)
    pure.commit(state)
    return extras


WAYS = {
    "optimize": ({}, by_optimize),
    "not waiting": ({"shared_variables": "device"}, lambda optimizer: by_optimize(optimizer, wait=False)),
    "many": ({}, lambda optimizer: optimizer.optimize_many([ROWS])[2]),
    "learner": ({}, by_learner),
    "async": ({"strategy": ao.Async(1)}, by_optimize),
    "elastic": ({"strategy": ao.Async(1, elastic_period=5)}, by_optimize),
}


@pytest.mark.parametrize("way", WAYS)
def test_outputs_and_updates_see_the_values_from_before_the_step(way):
    options, run = WAYS[way]
    optimizer, values = averaging(**options)
    with optimizer:
        extras = run(optimizer)
        np.testing.assert_allclose(extras["errors"], ROWS - [[1], [2]])
        np.testing.assert_allclose(extras["total"], [0, 9])
        assert optimizer.steps == 2 and values() == [4, 1.25, 27]


@pytest.mark.graphless
def test_a_skipped_step_updates_nothing_and_the_state_dict_has_the_variables():
    optimizer, values = averaging()
    optimizer.optimize([ROWS[0]])
    optimizer.optimize([ROWS[1] * np.nan])
    assert values() == [2, 0.5, 9]
    other, restored = averaging()
    other.load_state_dict(optimizer.state_dict())
    assert restored() == [2, 0.5, 9]


@pytest.mark.graphless
def test_minibatches_of_two_sizes_give_a_list_of_rows():
    optimizer, _ = averaging(ao.PpoOptimizer, epochs=1, minibatch_size=2, shuffle=False)
    _, _, extras = optimizer.optimize([ROWS[0]])
    assert [errors.tolist() for errors in extras["errors"]] == [[0, 1], [4.75]] and extras["total"].tolist() == [0, 3]


@pytest.mark.graphless
def test_dqn_and_the_solver_return_them_last():
    w, kept, x = lib.shared(np.float32(1), "w"), lib.shared(np.float32(3), "kept"), T.fvector("x")
    dqn, loss = ao.DqnOptimizer(0), (x * w * kept).sum()
    dqn.initialize([x], loss, [w], x + 1, outputs=[x.max(), x.min()])
    priorities, value, extras = dqn.optimize([ROWS[0]])
    assert (priorities.tolist(), value, extras) == ([2, 3, 7], 27, [6, 1])
    solver = ao.Solver([x], loss, "sgd", 0, outputs=x.max(), updates={kept: kept + 1})
    assert solver.step([ROWS[0]]) == (27, 6) and solver.parameters == [w] and kept.get_value() == 4


@pytest.mark.graphless
def test_updates_that_cannot_be_right_are_refused():
    w, rate, row, x = *(lib.shared(np.ones(shape, "float32"), name) for name, shape in SHAPES.items()), T.fvector("x")
    for updates, message in [
        ({w: w / 2}, "w, which the optimizer trains"),
        ({rate: rate / 2}, "rate, from which the learning rate is read"),
        ({x: x / 2}, "only shared variables, and x is not"),
        ({row: x}, r"row has shape \(2,\), but its update has \(3,\)"),
    ]:
        optimizer = ao.A2cOptimizer(rate)
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.initialize([x], (x * w).sum(), None, [w], updates=updates)
            optimizer.optimize([ROWS[0]])
