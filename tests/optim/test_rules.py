"""Every rule against optax, or a formula in numpy where optax has no such form."""

import jax
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt.graph import lib
from accel_opt.graph.residency import wide_types
from accel_opt.optim.rules import RULES
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear

pytestmark = pytest.mark.device
RATE = 0.02
jax_gradient = jax.jit(jax.value_and_grad(Regression.jax_loss))


def lasagne_adam(beta1=0.9, beta2=0.999, epsilon=1e-8):
    def update(grads, state, params):
        t, m, v = state
        t += 1
        m = [beta1 * old + (1 - beta1) * np.float64(g) for old, g in zip(m, grads, strict=True)]
        v = [beta2 * old + (1 - beta2) * np.float64(g) ** 2 for old, g in zip(v, grads, strict=True)]
        scale = RATE * np.sqrt(1 - beta2**t) / (1 - beta1**t)
        return [-scale * a / (np.sqrt(b) + epsilon) for a, b in zip(m, v, strict=True)], (t, m, v)

    return optax.GradientTransformation(lambda params: (0, [0] * 4, [0] * 4), update)


def in_float64(rule):
    """In float32 optax's ρ for RAdam is off by up to 0.04."""

    def wide(function):
        def call(*trees):
            with wide_types():
                trees = jax.tree.map(lambda x: x.astype("float64") if x.dtype == "float32" else x, trees)
                return jax.tree.map(np.asarray, jax.jit(function)(*trees))

        return call

    return optax.GradientTransformation(wide(rule.init), wide(rule.update))


CASES = [
    ("sgd", {}, optax.sgd(RATE)),
    ("momentum", {}, optax.sgd(RATE, 0.9)),
    ("nesterov", {"momentum": 0.8}, optax.sgd(RATE, 0.8, nesterov=True)),
    ("adagrad", {"initial_accumulator": 0.1, "epsilon": 0.01}, optax.adagrad(RATE, 0.1, 0.01)),
    ("RMSProp", {}, optax.rmsprop(RATE, 0.9, 1e-6)),
    ("rmsprop", {"epsilon": 0.1, "epsilon_outside": True}, optax.rmsprop(RATE, 0.9, 0.1, eps_in_sqrt=False)),
    (
        "rmsprop",
        {"rho": 0.95, "epsilon": 0.01, "initial_accumulator": 1, "centered": True, "momentum": 0.5},
        optax.rmsprop(RATE, 0.95, 0.01, initial_scale=1, centered=True, momentum=0.5),
    ),
    ("adam", {}, lasagne_adam()),
    ("adam", {"beta1": 0, "epsilon": 0.01}, lasagne_adam(beta1=0, epsilon=0.01)),
    ("adam", {"epsilon": 0.01, "epsilon_after_correction": True}, optax.adam(RATE, eps=0.01)),
    ("adamw", {"weight_decay": 0.3, "epsilon_after_correction": True}, optax.adamw(RATE, weight_decay=0.3)),
    ("radam", {"epsilon": 0.01}, in_float64(optax.radam(RATE, eps=0.01))),
    ("radam", {"beta2": 0.7}, optax.radam(RATE, b2=0.7)),
    ("muon", {}, in_float64(optax.contrib.muon(RATE))),
    (
        "muon",
        {"momentum": 0.8, "match_rms": True, "weight_decay": 0.3},
        in_float64(optax.contrib.muon(RATE, beta=0.8, consistent_rms=0.2, weight_decay=0.3, adam_weight_decay=0.3)),
    ),
    (lasagne_momentum, {"momentum": 0.7}, optax.sgd(RATE, 0.7)),
    (lambda *args: (list(lasagne_momentum(*args).items()), "steps"), {}, optax.sgd(RATE, 0.9)),
]


def compare(reference, decay=0.0, **options):
    problem = Regression()
    optimizer = problem.optimizer(RATE, **options)
    params, state = problem.initial, reference.init(problem.initial)
    for batch in batches(20):
        loss, grads = jax_gradient(params, *batch)
        norm = np.linalg.norm(flat(grads) + decay * flat(params))
        np.testing.assert_allclose(optimizer.optimize(batch), [loss, norm], rtol=1e-4)
        steps, state = reference.update(grads, state, params)
        params = optax.apply_updates(params, steps)
    np.testing.assert_allclose(problem.values(), flat(params), atol=1e-5)


def test_every_rule_has_a_case():
    assert set(RULES) <= {name for name, _, _ in CASES}


@pytest.mark.parametrize(("method", "arguments", "reference"), CASES)
def test_twenty_steps(method, arguments, reference):
    compare(reference, update_method=method, update_method_args=arguments)


@pytest.mark.parametrize(("strategy", "mode"), [("single", "device"), ("sync", "host"), ("sync", "device")])
def test_decay_then_clipping_then_the_scheduled_rule(strategy, mode):
    schedule = optax.linear_schedule(RATE, 0, 30)
    compare(
        optax.chain(optax.add_decayed_weights(0.2), optax.clip_by_global_norm(3), optax.sgd(schedule, 0.9)),
        decay=0.2,
        update_method="momentum",
        update_method_args={"weight_decay": 0.2},
        grad_norm_clip=3,
        lr_mult=ao.schedules.linear(steps=30),
        strategy=strategy,
        shared_variables=mode,
    )


def test_centered_rmsprop_survives_a_constant_gradient():
    w, optimizer = linear(update_method="rmsprop", update_method_args={"centered": True, "rho": 0.5})
    optimizer.optimize_many([np.full((200, 1), 777.7)])
    assert np.isfinite(w.get_value())


@pytest.mark.graphless
def test_muon_on_a_tall_matrix_and_a_kernel(rng):
    values, grads = ([rng.normal(size=shape).astype("float32") for shape in [(6, 2), (2, 1, 2, 2)]] for _ in range(2))
    params, optimizer = list(map(lib.shared, values)), ao.A2cOptimizer(RATE, update_method="muon")
    optimizer.initialize([], sum((param * g).sum() for param, g in zip(params, grads, strict=True)), None, params)
    optimizer.optimize([])
    reference = in_float64(optax.contrib.muon(RATE))
    steps, _ = reference.update(grads, reference.init(values), values)
    np.testing.assert_allclose(flat(param.get_value() for param in params), flat(values) + flat(steps), atol=1e-6)
