import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.backprop import grad_drop, recompute_grad
from accel_opt.graph import RandomStream, T, lib, softmax
from tests.backprop.checks import assert_close, normal, value_and_gradients, values_of, weights

pytestmark = pytest.mark.device


def reference(
    x,
    gs,
    uniforms,
    leaks=0,
    sign_only=True,
    sum_over_batch=True,
    keep="linear",
    sharpness=1,
    keep_norm=True,
    epsilon=1e-7,
):
    h = gs * (np.sign(x) if sign_only else x)
    h = h.sum(1, keepdims=True) if sum_over_batch else h
    r = sharpness * h.sum(0) / (2 * abs(h).sum(0) + epsilon)
    p = r + 0.5 if keep == "linear" else 1 / (1 + np.exp(-4 * r))
    masks = np.where(p >= uniforms, h >= 0, h <= 0)
    leaks = np.reshape(leaks, (-1, 1, 1))
    dropped = (gs * (leaks + (1 - leaks) * masks)).sum(0)
    return dropped * (np.linalg.norm(gs.sum(0)) / np.linalg.norm(dropped) if keep_norm else 1), masks.mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"leaks": [0.0, 0.3, 1.0], "keep_norm": False, "epsilon": 5.0},
        {"sign_only": False, "sharpness": 2.5},
        {"sum_over_batch": False, "keep": "sigmoid", "leaks": 0.2},
    ],
    ids=str,
)
def test_it_equals_numpy_given_the_same_uniforms(options, rng):
    array, gs = normal(rng, 4, 200), normal(rng, 3, 4, 200)
    array[:, :5], gs[0, :, 5:10] = 0, 0
    uniforms = rng.random(200 if options.get("sum_over_batch", True) else (4, 200), "float32")
    x = T.fmatrix("x")
    loss, mean_mask = grad_drop(x, [(x * g).sum() for g in gs], uniforms=uniforms, **options)
    assert loss.dtype == "float32"
    results = ao.compile_function([x], [loss, lib.grad(loss, x), mean_mask])(array)
    assert_close(results, [(array * gs).sum(), *reference(array, gs, uniforms, **options)])


def test_with_all_leaks_1_it_is_the_ordinary_gradient_and_heads_always_get_theirs(rng):
    x, leak = T.fmatrix("x"), T.fscalar("leak")
    trunk, left, right = params = [weights(rng, 4, 32), weights(rng, 32, 2), weights(rng, 32, 2)]
    shared = recompute_grad(T.tanh)(x @ trunk)
    losses = [((shared @ left) ** 2).mean(), recompute_grad(lambda h: (h @ right).mean())(shared)]
    loss = grad_drop(shared, losses, leaks=leak, stream=RandomStream(0)).loss
    function, array = ao.compile_function([x, leak], [loss, *lib.grad(loss, params)]), normal(rng, 8, 4)

    def plain(trunk, left, right):
        shared = jnp.tanh(array @ trunk)
        return ((shared @ left) ** 2).mean() + (shared @ right).mean()

    value, expected = value_and_gradients(plain, *values_of(params))
    assert_close(function(array, 1), [value, expected])
    dropped_value, dropped, *heads = function(array, 0)
    assert_close([dropped_value, *heads], [value, expected[1:]])
    assert np.linalg.norm(dropped - expected[0]) > 0.1 * np.linalg.norm(expected[0])


def test_an_optimizer_keeps_the_majority_by_its_share_and_reseeding_repeats_it():
    x, w, stream = T.fmatrix("x"), lib.shared(np.zeros(10_000, "float32")), RandomStream(0)
    shared = x + w
    loss, mean_mask = grad_drop(shared, [3 * shared.sum(), -shared.sum()], stream=stream, keep_norm=False)
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([x], loss, [mean_mask], [w])

    def step():
        w.set_value(np.zeros(10_000, "float32"))
        optimizer.optimize([np.ones((1, 10_000))])
        return -w.get_value()

    first, second = step(), step()
    assert set(first) == {3, -1} and np.mean(first == 3) == pytest.approx(0.75, abs=0.022)  # 5 standard errors
    assert not np.array_equal(first, second)
    stream.seed(0)
    assert np.array_equal(step(), first)
    assert optimizer.evaluate_constraints([np.full((1, 10_000), 9)]) == [0.5]


def test_large_logits_and_a_gradient_of_zero_stay_finite():
    x, w = T.fmatrix("x"), lib.shared(np.array([[1000, -1000]], "float32"))
    shared = T.log(softmax(x * w, axis=-1))  # The optimizer rebuilds this, and the heads too.
    losses = [-T.log(softmax(shared, axis=-1))[0, 1] * x[0, 0], 0 * shared.sum()]
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([x], grad_drop(shared, losses, leaks=1).loss, None, [w])
    assert optimizer.optimize([np.zeros((1, 2))]) == (0, 0)
    assert optimizer.optimize([np.ones((1, 2))])[0] == 2000
    assert w.get_value().tolist() == [[999, -999]]


def test_a_loss_that_does_not_reach_x_is_skipped_with_its_leak_but_still_counts():
    x, w = T.fmatrix("x"), T.fscalar("w")
    with pytest.warns(UserWarning, match=r"losses\[0\] does not reach x"):
        loss, _ = grad_drop(x, [w**2, 3 * x.sum(), -x.sum()], leaks=[1, 0, 0.5], uniforms=[0.7, 0.8], keep_norm=False)
    for_x, for_w = ao.compile_function([x, w], lib.grad(loss, [x, w]))([[1, 1]], 2)
    assert (for_x.tolist(), for_w) == ([[2.5, -1]], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": [T.fscalar()]}, "None of the losses has a gradient for x"),
        ({"losses": []}, "losses is empty"),
        ({"losses": [T.fvector()]}, r"losses\[0\] must be a scalar"),
        ({"leaks": [0, 0]}, "1 losses but 2 leaks"),
        ({"leaks": 1.5}, "from 0 to 1"),
        ({"keep": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"uniforms": np.zeros((2, 2))}, "uniforms must have 1 axes"),
        ({"uniforms": [0.5], "stream": object()}, "not both"),
    ],
)
def test_refusals(options, message):
    x = T.fmatrix("x")
    with pytest.raises(ValueError, match=message):
        grad_drop(x, **{"losses": [x.sum()]} | options)
