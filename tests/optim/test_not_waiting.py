"""Steps that the caller does not wait for."""

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.optim.strategies.stepping import StepEngine
from tests.optim.problems import linear

pytestmark = [pytest.mark.device, pytest.mark.graphless, pytest.mark.newest]


def test_the_schedule_follows_the_updates_that_were_applied(monkeypatch):
    """Update n has the rate n + 1, and every seventh gradient is NaN. The host looks once in 32 steps."""
    looks, count = [], StepEngine._count
    monkeypatch.setattr(StepEngine, "_count", lambda *arguments: looks.append(1) or count(*arguments))
    w, optimizer = linear(lambda step: step + 1.0, shared_variables="device")
    gradient, results = np.zeros(2, np.float32), []
    for call in range(70):
        gradient[:] = np.nan if call % 7 == 6 else 2
        results.append(optimizer.optimize([gradient], wait=False))
    assert len(looks) == 2 and all(isinstance(result, jax.Array) for result in results[-1])
    assert (optimizer.steps, optimizer.skipped_steps, w.get_value()) == (60, 10, -2 * sum(range(61)))
    assert [float(x) for x in results[2]] == [2 * -6, 2]
    assert optimizer.optimize([[1]]) == (-2 * sum(range(61)), 1) and w.get_value() == -2 * sum(range(61)) - 61


@pytest.mark.parametrize("look", [lambda opt: opt.steps, lambda opt: opt.state_dict(), lambda opt: opt.close()])
def test_a_fault_blocks_the_later_steps_and_is_raised_at_the_next_look(look):
    w, action = lib.shared(np.zeros(3, "float32")), T.ivector()
    optimizer = ao.DqnOptimizer(1.0, update_method="sgd", shared_variables="device")
    optimizer.initialize([action], w[action + 1].sum(), [w], w[action + 1])
    for index in (0, 5, 1):
        optimizer.optimize([[index]], wait=False)
    with pytest.raises(IndexError):
        look(optimizer)
    assert optimizer.steps == 1 and w.get_value().tolist() == [0, -1, 0]


def test_non_finite_gradients_in_a_row_count_across_both_kinds_of_call():
    _, optimizer = linear(shared_variables="device", max_nonfinite=3)
    optimizer.optimize([[np.nan]])
    optimizer.optimize([[np.nan]], wait=False)
    with pytest.raises(ao.NonFiniteError):
        optimizer.optimize([[np.nan]])


def test_variables_on_the_host_are_true_after_each_step_all_the_same():
    w, optimizer = linear()
    optimizer.optimize([[3]], wait=False)
    assert w.get_value() == -3
