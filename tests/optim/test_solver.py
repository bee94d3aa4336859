import jax
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import RandomStream, T, lib
from accel_opt.graph.library import disconnected_grad
from accel_opt.optim.solver import Solver
from tests.optim.problems import Regression, batches, flat

GRADIENT = jax.jit(jax.value_and_grad(Regression.jax_loss))


def decaying(step):
    return 0.05 * 0.5**step


ORACLES = {
    "Adam": optax.adam(decaying, b1=0.7),
    "rmsprop": optax.rmsprop(decaying, decay=0.7, eps=1e-6),
    "momentum": optax.sgd(decaying, momentum=0.7),
    "adagrad": optax.adagrad(decaying, initial_accumulator_value=0.7, eps=1e-6),
    "SGD": optax.sgd(decaying),
}


@pytest.mark.parametrize("name", ORACLES)
def test_each_solver_equals_optax(name):
    problem, oracle = Regression(), optax.chain(optax.add_decayed_weights(0.1), ORACLES[name])
    solver = Solver(problem.inputs, problem.loss, name, 0.05, ao.schedules.half_life(steps=1), 0.7, 0.1)
    params, update = problem.initial, jax.jit(oracle.update)
    state = oracle.init(params)
    for batch in batches(4):
        loss, grads = GRADIENT(params, *batch)
        assert solver.step(batch) == pytest.approx(float(loss), rel=1e-5)
        steps, state = update(grads, state, params)
        params = [np.asarray(param) + np.asarray(step) for param, step in zip(params, steps, strict=True)]
    np.testing.assert_allclose(problem.values(), flat(params), atol=2e-6)


def test_derived_steps_have_their_own_parameters_loss_and_state():
    a, b, x = lib.shared(np.float32(1), "a"), lib.shared(np.float32(2), "b"), T.fscalar()
    both = Solver([x], x * (a + b), "momentum", 0.5, momentum=0.5, weight_decay=1)
    head, other = both.derive(vars_to_opt=b), both.derive(inputs=[], loss=4 * a, solver_name="sgd", weight_decay=0)
    seen = []
    for solver, arrays in [(both, [2]), (head, [2]), (other, []), (both, [2])]:
        solver.step(arrays)
        seen.append((a.get_value(), b.get_value()))
    # The last step's velocities are 3/2 + (2 − 2.5) and 4/2 + (2 − 1).
    assert seen == [(-0.5, 0), (-0.5, -1), (-2.5, -1), (-3, -2.5)]
    assert (both.steps, head.steps, other.parameters) == (2, 1, [a])


def test_by_default_only_what_has_a_gradient_is_trained():
    w, target, running, data = (lib.shared(np.ones(2, "float32"), name) for name in ("w", "target", "running", "data"))
    running.default_update = running + 1
    x, power = T.fvector(), lib.shared(2)
    loss = T.sum((w * x * running - disconnected_grad(target)) ** power * RandomStream(0).uniform(size=(2,)))
    assert Solver([], loss, "sgd", 0.1, givens={x: data}).parameters == [w]


def test_layers_can_be_chosen(rng):
    trunk, head, x = nn.Dense(2, 2, rng=rng), nn.Dense(2, 1, rng=rng), T.fmatrix()
    solver = Solver([x], head(trunk(x)).mean(), "sgd", 0.1, vars_to_opt=[head, trunk.b])
    assert solver.parameters == [head.W, head.b, trunk.b]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solver_name": "adamm"}, "Did you mean 'adam'. Known: adagrad, adam, momentum, rmsprop, sgd"),
        ({"lr_policy": "step"}, "lr_policy must be 'fixed' or a schedule"),
        ({"momentum": 1.5}, "beta1 must be"),
        ({"momentum": 0.5, "update_method_args": {"beta1": 0.1}}, "update_method_args has beta1"),
        ({"update_method": "sgd"}, "solver_name names the rule"),
        ({"vars_to_opt": []}, "vars_to_opt is empty"),
        ({"vars_to_opt": "w1"}, "must hold shared variables or layers"),
        ({"loss": T.fscalar()}, "nothing to optimize"),
    ],
)
def test_mistakes_are_named(changes, message):
    problem = Regression()
    with pytest.raises((TypeError, ValueError), match=message):
        Solver(**{"inputs": problem.inputs, "loss": problem.loss, "solver_name": "adam", "base_lr": 1} | changes)
