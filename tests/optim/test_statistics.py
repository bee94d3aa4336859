import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import RandomStream, lib
from accel_opt.optim import stage_times
from accel_opt.optim.learner import Learner
from tests.optim.problems import Regression, batches, flat

pytestmark = pytest.mark.device
KEYS = ["0:w1", "1:b1", "2:w2", "3:b2"]


def norms(arrays):
    return [np.linalg.norm(array) for array in arrays]


@pytest.mark.parametrize("strategy", ["single", "sync"])
def test_norms_of_the_gradient_and_the_step(strategy):
    problem, [batch] = Regression(), batches(1)
    optimizer = problem.optimizer(update_method="adam", grad_norm_clip=0.1, statistics=True, strategy=strategy)
    optimizer.optimize(batch)
    grads = jax.grad(Regression.jax_loss)(problem.initial, *batch)
    steps = [param.get_value() - start for param, start in zip(problem.params, problem.initial, strict=True)]
    found = optimizer.statistics()
    np.testing.assert_allclose([found.grad_norms[key] for key in KEYS], norms(grads), rtol=1e-5)
    np.testing.assert_allclose([found.step_norms[key] for key in KEYS], norms(steps), rtol=1e-5)
    np.testing.assert_allclose([found.grad_norm, found.step_norm], norms([flat(grads), flat(steps)]), rtol=1e-5)


def test_ppo_has_norms_for_each_minibatch():
    optimizer = Regression().optimizer(0.5, ao.PpoOptimizer, update_method="sgd", minibatch_size=4, statistics=True)
    _, grad_norms = optimizer.optimize(*batches(1))
    np.testing.assert_allclose(optimizer.statistics().step_norm, grad_norms / 2, rtol=1e-4)


def test_statistics_are_off_by_default():
    optimizer = Regression().optimizer()
    optimizer.optimize(*batches(1))
    with pytest.raises(RuntimeError, match="statistics=True"):
        optimizer.statistics()


@pytest.mark.parametrize("mode", ["host", "device"])
def test_gradients_and_their_diversity_change_nothing(mode):
    problem, [(x, y)] = Regression(), batches(1)
    optimizer = problem.optimizer(shared_variables=mode, grad_norm_clip=0.01)
    before = optimizer.state_dict()
    each = jax.vmap(jax.grad(Regression.jax_loss), (None, 0, 0))(problem.initial, x, y)
    np.testing.assert_allclose(flat(optimizer.gradients([x, y])), flat(g.mean(0) for g in each), atol=1e-5)
    apart, together = np.array([[(g**2).sum(), (g.sum(0) ** 2).sum()] for g in each]).T
    found = optimizer.gradient_diversity([x, y], problem.errors**2)
    np.testing.assert_allclose([found.per_parameter[key] for key in KEYS], apart / together, rtol=1e-4)
    assert found.batch_size_bound == 12 * found.whole == pytest.approx(12 * apart.sum() / together.sum(), rel=1e-4)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_gradients_leave_random_streams_where_they_are():
    w = lib.shared(np.float32(0))
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([], w * RandomStream(0).normal(), None, [w])
    [gradient] = optimizer.gradients([])
    optimizer.optimize([])
    assert w.get_value() == -gradient != 0


@pytest.mark.graphless
def test_each_stage_is_timed_by_itself_and_nothing_changes(monkeypatch):
    """The clock is made up: it moves only within a stage, by that stage's number."""
    clock, names = [0], ["gradient", "all_reduce", "update", "copy_params"]

    def ticking(stage, ticks):
        @functools.wraps(stage)
        def call(*arguments):
            clock[0] += ticks
            return stage(*arguments)

        return call

    monkeypatch.setattr(stage_times, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for ticks, name in enumerate(names, 1):
        monkeypatch.setattr(Learner, name, ticking(getattr(Learner, name), ticks))
    problem = Regression(dtype="float64")
    optimizer, before = problem.optimizer(lambda step: 0.1), problem.values()
    assert optimizer.time_stages(batches(1)[0], repeats=3) == dict(zip(names, [1, 2, 3, 4], strict=True))
    assert optimizer.steps == 0 and np.array_equal(problem.values(), before)
