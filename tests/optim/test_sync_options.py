"""The options of sync that one rank can show, and bfloat16 products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, conv2d, lib
from accel_opt.optim.strategies.replicas import dissent
from accel_opt.optim.strategies.synchronous import sharding_pays, uses_xla
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear


@pytest.mark.device
@pytest.mark.parametrize("transport", ["host", "xla"])
def test_accumulated_calls_take_the_step_of_their_whole_batch(transport):
    problem, params = Regression(), Regression().initial
    strategy = ao.Sync(transport=transport, accumulate=3)
    optimizer = problem.optimizer(update_method="sgd", grad_norm_clip=1, strategy=strategy)
    for x, y in batches(2):
        norms = [optimizer.optimize([x[rows], y[rows]])[1] for rows in (slice(2), slice(0), slice(2, None))]
        first, whole = (jax.grad(problem.jax_loss)(params, x[:n], y[:n]) for n in (2, 12))
        expected = [np.linalg.norm(flat(first)), 0, np.linalg.norm(flat(whole))]
        np.testing.assert_allclose(norms, expected, rtol=1e-5)
        params = [p - 0.05 * g / max(expected[2], 1) for p, g in zip(params, whole, strict=True)]
    np.testing.assert_allclose(problem.values(), flat(params), atol=1e-6)
    assert optimizer.steps == 2


@pytest.mark.graphless
def test_what_is_unsent_in_a_state_dict():
    _, accumulating = linear(size=2, strategy=ao.Sync(accumulate=2))
    fresh = accumulating.state_dict()
    accumulating.optimize([[1]])
    half = accumulating.state_dict()
    with pytest.raises(ValueError, match=r"sync/accumulated has shape \(1, 3\)"):
        accumulating.load_state_dict(half | {"sync/accumulated": np.zeros((1, 3))})
    with pytest.raises(ValueError, match="damaged"):
        accumulating.load_state_dict(fresh | {"sync/calls": np.array(1)})
    accumulating.load_state_dict(fresh)
    assert accumulating.state_dict().keys() == fresh.keys() < half.keys()
    w, plain = linear(size=2)
    w.set_value(np.ones(2, "float32"))
    with pytest.raises(ValueError, match="half-done accumulation"):
        plain.load_state_dict(half)
    assert w.get_value().tolist() == [1, 1]


@pytest.mark.graphless
def test_close_applies_a_half_done_accumulation():
    w, optimizer = linear(strategy=ao.Sync(accumulate=4))
    for value in (1, 2, 6):
        optimizer.optimize([[value]])
    optimizer.close()
    assert (w.get_value(), optimizer.steps) == (-3, 1) and "sync/calls" not in optimizer.state_dict()


def rounded(array):
    return np.asarray(jnp.asarray(array, jnp.bfloat16), "float64")


@pytest.mark.device
@pytest.mark.parametrize("kind", ["dot", "matmul", "conv"])
def test_products_take_bfloat16_and_nothing_else_does(kind, rng):
    """The gradient of Σ(x·w) + Σ(x∘b) is, for w, a sum of x's rows by a product; and for b, x itself."""
    data = rng.normal(size=(2, 3)).astype("float32")
    w, b, x = lib.shared(np.ones((3, 1), "float32")), lib.shared(np.ones((2, 3), "float32")), T.fmatrix()
    products = {
        "dot": lambda: T.dot(x, w),
        "matmul": lambda: x @ w,
        "conv": lambda: conv2d(x[:, :, None, None], w.T[:, :, None, None]),
    }
    optimizer = ao.A2cOptimizer(1e-4, update_method="sgd", compute_dtype="bfloat16")
    optimizer.initialize([x], products[kind]().sum() + (x * b).sum(), None, [w, b])
    for_w, for_b = optimizer.gradients([data])
    np.testing.assert_allclose(for_w[:, 0], rounded(data).sum(axis=0), rtol=2**-8)
    assert np.abs(for_w[:, 0] - data.sum(axis=0)).max() > 1e-5
    np.testing.assert_array_equal(for_b, data)
    optimizer.optimize([data])  # A step that bfloat16 parameters would lose.
    assert w.get_value().dtype == np.float32
    np.testing.assert_allclose(w.get_value(), 1 - 1e-4 * for_w, atol=1e-7)


@pytest.mark.device
def test_bfloat16_training_follows_float32():
    trained = []
    for dtype in (None, "bfloat16"):
        problem = Regression()
        optimizer = problem.optimizer(update_method="sgd", compute_dtype=dtype)
        for batch in batches(20):
            optimizer.optimize(batch)
        trained.append(problem.values() - flat(problem.initial))
    assert 1e-5 < np.linalg.norm(trained[1] - trained[0]) / np.linalg.norm(trained[0]) < 2**-6


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ao.Sync(transport="shared"), "Did you mean 'shared_memory'"),
        (lambda: ao.Sync(sharded="yes"), "sharded must be True, False, or None"),
        (lambda: ao.Sync(wire_dtype="float16"), "wire_dtype must be 'bfloat16'"),
        (lambda: ao.Sync(accumulate=0), "accumulate must be an integer of at least 1"),
        (lambda: ao.Sync(check_every=0.5), "check_every must be an integer"),
        (lambda: ao.A2cOptimizer(1, compute_dtype="half"), "compute_dtype must be 'bfloat16'"),
        (lambda: Regression(dtype="float64").optimizer(compute_dtype="bfloat16"), "needs float32 parameters"),
        (lambda: linear(update_method=lasagne_momentum, strategy=ao.Sync(sharded=True)), "cannot be sharded"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.graphless
def test_the_choices():
    assert uses_xla("auto", on_gpu=True, obstacle=None)
    assert not uses_xla("auto", on_gpu=True, obstacle="ranks share a GPU")
    assert not uses_xla("auto", on_gpu=False, obstacle=None)
    assert not uses_xla("host", on_gpu=True, obstacle=None)
    on_cpu = [sharding_pays(size, ranks, on_gpu=False, on_mesh=False) for size, ranks in [(5_000, 8), (10**6, 1)]]
    assert on_cpu == [False, False] and sharding_pays(10**6, 2, on_gpu=False, on_mesh=False)
    assert [sharding_pays(10**8, 8, on_gpu=True, on_mesh=mesh) for mesh in (False, True)] == [False, True]


@pytest.mark.graphless
def test_the_minority_is_blamed_for_a_drift():
    assert dissent([[7, 2], [1, 2], [1, 2], [1, 9]], ["0:w", "1:b"]) == {0: ["0:w"], 3: ["1:b"]}
    assert dissent([[1, 2]] * 3, ["0:w", "1:b"]) == {}
