"""The three kinds of step, and the graphs that they must get right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt import nn
from accel_opt.backprop import recompute_grad
from accel_opt.graph import RandomStream, T, lib, softmax
from accel_opt.graph.library import module
from accel_opt.graph.residency import wide_types
from accel_opt.optim.objective import Objective
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear

pytestmark = pytest.mark.device
both_strategies = pytest.mark.parametrize("strategy", ["single", "sync"])


def gradient_by_sgd(inputs, loss, params, arrays, **options):
    before = flat(param.get_value() for param in params)
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize(inputs, loss, None, params, **options)
    value, _ = optimizer.optimize(arrays)
    return value, before - flat(param.get_value() for param in params)


def test_dqn_returns_priorities_from_before_the_step_and_scales_the_trunks_gradients():
    problem = Regression()
    optimizer = ao.DqnOptimizer(1, update_method="sgd", scale_conv_grads=problem.get_params(trainable=True)[:2])
    optimizer.initialize(problem.inputs, problem.loss, problem, abs(problem.errors))
    [(x, y)] = batches(1)
    priorities, loss = optimizer.optimize([x, y])
    w1, b1, w2, b2 = problem.initial
    np.testing.assert_allclose(priorities, abs(np.tanh(x @ w1 + b1) @ w2 + b2 - y), atol=1e-5)
    assert loss == pytest.approx(np.mean(priorities**2), rel=1e-5)
    expected = flat(jax.grad(Regression.jax_loss)(problem.initial, x, y))
    expected[:20] /= np.sqrt(2)
    np.testing.assert_allclose(flat(problem.initial) - problem.values(), expected, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda layer: layer, recompute_grad], ids=["plain", "recomputed"])
def test_scale_conv_grads_goes_by_the_graph(wrap, rng):
    trunk, head, x = nn.Conv(1, 2, 3, rng=rng, name="trunk"), nn.Dense(2, 1, rng=rng, name="convert"), T.ftensor4()
    loss, params = head(wrap(lambda x: T.tanh(trunk(x)))(x).flatten(2)).sum(), [trunk.W, trunk.b, head.W, head.b]
    gradients = []
    for scale in (False, True):
        optimizer = ao.DqnOptimizer(1, scale_conv_grads=scale)
        optimizer.initialize([x], loss, params, loss)
        gradients.append(optimizer.gradients([np.ones((1, 1, 3, 3))]))
    assert [np.mean(a / b) for a, b in zip(*gradients, strict=True)] == pytest.approx([2**0.5, 2**0.5, 1, 1])


@both_strategies
def test_ppo_takes_every_row_once_in_each_epoch(strategy):
    w, row = lib.shared(np.zeros(10, "float32")), T.ivector()
    optimizer = ao.PpoOptimizer(1, update_method="sgd", epochs=3, minibatch_size=4, strategy=strategy)
    optimizer.initialize([row], w[row].sum(), None, [w])
    assert optimizer.optimize([np.arange(10)])[1] ** 2 == pytest.approx([4, 3, 3] * 3)
    assert w.get_value().tolist() == [-3] * 10


def test_losses_are_summed_and_constraints_stay_out_of_the_gradient():
    w, unreached = lib.shared(np.float32(2)), lib.shared(np.ones(2, "float32"))
    x, unused, scale = T.fvector(), T.imatrix(), T.fscalar()
    optimizer = ao.A2cOptimizer(0.5, update_method="sgd")
    optimizer.initialize([x, unused], [w**2, scale * w * x.sum()], [100 * w * scale], [w, unreached], {scale: 3})
    arrays = [np.ones(2), np.zeros((5, 1), int)]
    assert optimizer.optimize(arrays) == (16, 10)
    assert (w.get_value(), unreached.get_value().tolist()) == (-3, [1, 1])
    assert optimizer.evaluate_constraints(arrays) == [-900]


@both_strategies
@pytest.mark.parametrize("method", ["adam", lasagne_momentum])
def test_many_steps_at_once_equal_as_many_calls(strategy, method):
    data = batches(9, rows=4)
    data[4][1][0] = np.nan
    options = {"update_method": method, "lr_mult": ao.schedules.linear(steps=10)}
    reference, ppo, many = Regression(), Regression(), Regression()
    one = reference.optimizer(**options)
    expected = np.transpose([one.optimize(batch) for batch in data * 2])
    whole = [np.concatenate(column) for column in zip(*data, strict=True)]
    epochs = ppo.optimizer(
        kind=ao.PpoOptimizer, epochs=2, minibatch_size=4, shuffle=False, strategy=strategy, **options
    )
    np.testing.assert_allclose(epochs.optimize(whole), expected, rtol=1e-4)
    stacked = [np.stack(column) for column in zip(*data * 2, strict=True)]
    np.testing.assert_allclose(many.optimizer(strategy=strategy, **options).optimize_many(stacked), expected, 1e-4)
    np.testing.assert_allclose([ppo.values(), many.values()], [reference.values()] * 2, atol=1e-5)
    assert (epochs.steps, epochs.skipped_steps) == (16, 2)


def test_ppo_draws_a_fresh_permutation_for_each_epoch():
    def minibatches(seed):
        w, x, scale, given = lib.shared(np.float32(0)), T.fvector(), T.fscalar(), T.fscalar()
        optimizer = ao.PpoOptimizer(0, epochs=3, minibatch_size=4, seed=seed)
        optimizer.initialize([x, scale], w + x.sum() * scale * given, None, [w], givens={given: 2})
        return optimizer.optimize([2.0 ** np.arange(12), 0.5])[0].reshape(3, 3)  # A loss spells its rows.

    losses = minibatches(0)
    assert losses.sum(1).tolist() == [2**12 - 1] * 3
    assert len({tuple(epoch) for epoch in losses}) == 3
    np.testing.assert_array_equal(minibatches(0), losses)


@both_strategies
def test_each_minibatch_gets_new_random_draws(strategy):
    w, x = lib.shared(np.float32(0)), T.fvector()
    optimizer = ao.PpoOptimizer(0, epochs=2, minibatch_size=1, strategy=strategy)
    optimizer.initialize([x], w + RandomStream(0).normal(size=x.shape).sum(), None, [w])
    assert len(np.unique([optimizer.optimize([np.zeros(3)])[0] for _ in range(2)])) == 12


def test_lr_mult_may_be_a_number_or_a_shared_scalar():
    w, optimizer = linear(0.5, lr_mult=3)
    optimizer.optimize([[1]])
    assert w.get_value() == -1.5
    multiplier = lib.shared(2.0)
    w, optimizer = linear(0.5, lr_mult=multiplier, shared_variables="device")
    optimizer.optimize([[1]])
    multiplier.set_value(10.0)
    optimizer.optimize([[1]])
    assert w.get_value() == -6


def entropy(p):
    return -(p * T.log(p)).sum()


@pytest.mark.parametrize(
    ("graph", "reference"),
    [
        (lambda p, a: T.log(p).mean(), lambda logp, a: logp.mean()),
        (lambda p, a: T.log(p[T.arange(a.shape[0]), a]).sum(), lambda logp, a: logp[jnp.arange(3), a].sum()),
        (lambda p, a: entropy(p), lambda logp, a: -(jnp.exp(logp) * logp).sum()),
    ],
)
@pytest.mark.parametrize("in_scan", [False, True])
def test_extreme_logits(graph, reference, in_scan):
    start, actions = np.float32([[1000, -1000, 0], [-1000, 1000, 999], [0.5, 0, 1]]), np.array([1, 2, 0])
    logits, a = lib.shared(start.copy()), T.lvector()
    loss = graph(softmax(logits, axis=-1), a)
    if in_scan:
        loss = lib.scan(lambda z, a: graph(softmax(z, axis=-1), a), logits[None], None, a)[0].sum()
    value, gradient = gradient_by_sgd([a], loss, [logits], [actions])
    expected, expected_gradient = jax.value_and_grad(lambda z: reference(jax.nn.log_softmax(z), actions))(start)
    assert value == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient.ravel(), atol=1e-4)


def test_disconnected_grad_holds_and_integers_stay_whole():
    x, big = lib.shared(np.float32([2, 3])), T.lvector()
    loss = (x * module("gradient").disconnected_grad(x)).sum() + (big % 1000).sum()
    value, gradient = gradient_by_sgd([big], loss, [x], [[2**40]])
    assert (value, gradient.tolist()) == (13 + 776, [2, 3])


def test_float32_parameters_keep_float64_out_and_float64_ones_keep_it():
    w, scale, x, n = lib.shared(np.ones(3, "float32")), lib.shared(np.float32(2)), T.dmatrix(), T.lvector()
    loss = T.mean((x @ w * 0.1 - n / n.sum()) ** 2) * scale + T.exp(n).mean()
    objective = Objective([x, n], [loss], [w, scale], None)
    arrays = objective.computation.feed([np.ones((2, 3)), [1, 2]])
    with wide_types():
        program = jax.jit(objective.gradient).lower({}, np.ones(4, "float32"), arrays).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and "f64" not in "".join(products)  # Only what depends on no parameter keeps its dtype.

    w, x = lib.shared(1.0), T.dvector()
    assert gradient_by_sgd([x], w * x.sum(), [w], [[1 + 1e-12]])[1][0] == 1 + 1e-12


@both_strategies
@pytest.mark.parametrize("method", ["adam", lasagne_momentum])
def test_a_non_finite_gradient_changes_nothing_and_a_run_of_them_stops(strategy, method):
    _, optimizer = linear(update_method=method, strategy=strategy, max_nonfinite=3)
    for _ in range(2):  # A good step starts the count anew.
        optimizer.optimize([[1]])
        before = optimizer.state_dict()
        assert not np.isfinite([optimizer.optimize([[bad]])[1] for bad in (np.nan, np.inf)]).any()
    with pytest.raises(ao.NonFiniteError, match="3 gradients in a row"):
        optimizer.optimize([[np.nan]])
    after = optimizer.state_dict()
    assert {key for key in before if before[key] != after[key]} == {"skipped", "skipped_in_a_row"}
    assert (optimizer.steps, optimizer.skipped_steps) == (2, 5)


@both_strategies
@pytest.mark.filterwarnings("ignore:Setting default_update")
def test_default_updates_in_the_loss_run_with_good_steps_only(strategy):
    w, total, x = lib.shared(np.float32(0)), lib.shared(np.float32(0)), T.fvector()
    total.default_update = total + x.sum()
    optimizer = ao.A2cOptimizer(1, update_method="sgd", strategy=strategy)
    optimizer.initialize([x], w * (x.sum() + total), None, [w])
    for value in (1, np.nan, 2):
        optimizer.optimize([[value]])
    assert (total.get_value(), w.get_value()) == (3, -4)


@both_strategies
def test_ppo_leaves_out_a_minibatch_without_weight(strategy):
    w, x = lib.shared(np.float32(0)), T.fvector()
    optimizer = ao.PpoOptimizer(1, update_method="sgd", epochs=1, minibatch_size=2, shuffle=False, strategy=strategy)
    optimizer.initialize([x], w * x.sum(), None, [w])
    _, norms = optimizer.optimize([[1, 2, 4, 8, 16, 32]], [1, 0, 0, 0, 1, 1])
    assert (norms.tolist(), w.get_value()) == ([3, 48], -51)


def test_draws_inside_a_scan_are_new_in_each_step():
    w, x, stream = lib.shared(np.float32(0)), T.fvector(), RandomStream(0)
    noisy, _ = lib.scan(lambda item: stream.normal(item, 1), x)
    optimizer = ao.A2cOptimizer(0)
    optimizer.initialize([x], w + noisy.sum(), None, [w])
    assert len(np.unique([optimizer.optimize_many([np.zeros((2, 3))])[0] for _ in range(2)])) == 4


def test_a_lone_sequence_and_its_one_initial_state_are_no_mistake():
    w, x, start = lib.shared(np.float32(2)), T.ftensor3(), T.fmatrix()
    states, _ = lib.scan(lambda item, state: state + w * item, x, start)
    _, gradient = gradient_by_sgd([x, start], states[-1].sum(), [w], [np.ones((5, 1, 4)), np.ones((1, 4))])
    assert gradient == 20
