"""Parameter groups, against an optax optimizer for each parameter."""

import functools

import jax
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.optim.groups import ParameterGroup, groups_for
from tests.optim.problems import Regression, batches, flat, lasagne_momentum
from tests.optim.rule_cases import ADAMW, GROUPS

pytestmark = pytest.mark.graphless
gradient = jax.jit(jax.grad(Regression.jax_loss))


@functools.cache
def by_optax(rule, decay):
    """The values after four clipped steps with GROUPS, and the gradient's norms."""
    params, norms = Regression().initial, []
    rates, decays = [0.005, 0, 0.05, 0.05], [decay, 0, decay, 0]
    rules = [
        optax.adamw(rate, weight_decay=decay) if rule == "adamw" else optax.sgd(rate, 0.9)
        for rate, decay in zip(rates, decays, strict=True)
    ]
    states = [each.init(param) for each, param in zip(rules, params, strict=True)]
    for batch in batches(4):
        grads = [np.array(g) for g in gradient(params, *batch)]
        grads[1] *= 0
        if rule != "adamw":
            grads = [g + decay * param for g, decay, param in zip(grads, decays, params, strict=True)]
        norms.append(np.linalg.norm(flat(grads)))
        for n, each in enumerate(rules):
            update, states[n] = each.update(grads[n] / max(norms[-1], 1), states[n], params[n])
            params[n] = params[n] + np.asarray(update)
    return flat(params), norms


MOMENTUM = {"update_method": "momentum", "update_method_args": {"weight_decay": 0.3}}


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        (MOMENTUM, ("momentum", 0.3)),
        (ADAMW, ("adamw", 0.3)),
        (ADAMW | {"strategy": ao.Async(4)}, ("adamw", 0.3)),
        (ADAMW | {"strategy": ao.Async(2, sync_period=3)}, ("adamw", 0.3)),
        (MOMENTUM | {"strategy": ao.Async(3, store="server")}, ("momentum", 0.3)),
        ({"update_method": lasagne_momentum, "groups": GROUPS[:2]}, ("momentum", 0)),
        ({"update_method": optax.sgd(1, 0.9), "groups": GROUPS[:2]}, ("momentum", 0)),
    ],
    ids=["momentum", "adamw", "async", "sync_period", "server", "callable", "optax"],
)
def test_each_group_has_its_rate_and_decay_and_the_frozen_stay_out(options, reference):
    problem, (values, norms) = Regression(), by_optax(*reference)
    with problem.optimizer(**{"groups": GROUPS, "grad_norm_clip": 1} | options) as optimizer:
        np.testing.assert_allclose([optimizer.optimize(batch)[1] for batch in batches(4)], norms, rtol=1e-4)
    np.testing.assert_allclose(problem.values(), values, atol=1e-5)
    assert problem.params[1].get_value().tobytes() == problem.initial[1].tobytes()


def test_the_frozen_stay_whatever_moments_were_loaded_and_whatever_gradient_is_given():
    problem, batch = Regression(), batches(1)[0]
    free = problem.optimizer(update_method="muon")
    free.optimize(batch)
    held = problem.optimizer(update_method="muon", groups=[ParameterGroup(problem.params[:2], frozen=True)])
    held.load_state_dict(free.state_dict())
    pure = held.learner()
    state, grad, _ = pure.gradient(pure.init(), batch)
    _, following, norm = pure.update(state, grad._replace(vector=np.ones(26)))
    assert (following != state.params).tolist() == [False] * 20 + [True] * 6 and norm == pytest.approx(6**0.5)


def travelling(grads, params, learning_rate):
    distance = lib.shared(np.float32(0), "distance")
    return {distance: distance + learning_rate}


def rate_within_momentum(grads, params, learning_rate):
    updates = {}
    for grad, param in zip(grads, params, strict=True):
        velocity, latest = (lib.shared(np.zeros_like(param.get_value())) for _ in range(2))
        updates |= {latest: learning_rate * grad, velocity: velocity / 2 + learning_rate * grad}
        updates[param] = param - updates[velocity]
    return updates


def test_a_callable_s_state_is_the_same_whatever_the_groups():
    params, x = [lib.shared(np.float32(0), name) for name in "abcd"], T.fvector()
    loss = x.sum() * sum(n * param for n, param in enumerate(params, 1))
    groups = [{"params": "a", "frozen": True}, {"params": "c", "lr_mult": 4}]
    plain, grouped = (ao.A2cOptimizer(1, update_method=rate_within_momentum, groups=g) for g in (None, groups))
    for optimizer in (plain, grouped):
        optimizer.initialize([x], loss, None, params)
    plain.optimize([[1]])
    grouped.load_state_dict(plain.state_dict())
    grouped.optimize([[1]])
    assert [param.get_value() for param in params] == [-1, -2 - 3, -3 - 13.5, -4 - 6]
    assert [grouped.state_dict()[f"custom/{n}:"] for n in (0, 2, 4, 6)] == [0, 2, 12, 4]


def test_each_of_several_optimizers_takes_the_patterns_that_match_its_own():
    params = Regression().params
    shares = groups_for(params[2:], params, [{"params": ["w1", "w2"], "lr_mult": 2}, {"params": "b1", "frozen": True}])
    assert [(group.params, group.lr_mult) for group in shares] == [(("w2",), 2)]
    with pytest.raises(ValueError, match="'w3' matches no parameter"):
        groups_for(params[2:], params, [{"params": "w3"}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [{"params": "v*"}]}, r"groups\[0\], 'v\*' matches no parameter. Their names are: w1, b1"),
        ({"groups": [{"params": lib.shared(0.0, "other")}]}, "has other, which is not among"),
        ({"groups": [*GROUPS, {"params": "w*", "lr_mult": 2}]}, "lr_mult of w1 to 2.0, and an earlier group to 0.1"),
        ({"groups": [*GROUPS, {"params": "w1", "lr_mult": 1}]}, "lr_mult of w1 to 1.0, and an earlier group to 0.1"),
        ({"groups": [*GROUPS, {"params": "b1", "frozen": False}]}, "frozen of b1 to False, and an earlier group"),
        ({"groups": GROUPS[:1], "update_method": travelling}, "updates distance by the learning rate"),
        ({"groups": [{"params": "w1", "lr": 2}]}, r"key of groups\[0\]: 'lr'.*lr_mult"),
        ({"groups": [{"params": "w1", "lr_mult": -1}]}, "lr_mult must be a number of at least 0"),
        ({"groups": GROUPS[0]}, "groups must be a list"),
        ({"groups": GROUPS, "update_method": optax.adamw}, "weight_decay .* cannot reach into this update_method"),
        ({"groups": GROUPS, "kind": ao.KfacOptimizer}, "K-FAC cannot run with groups"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Regression().optimizer(**options)
