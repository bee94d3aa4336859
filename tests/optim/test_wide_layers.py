"""Large matrices, whose products and updates are rearranged for speed on CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.graph.kernels import calling
from accel_opt.optim import fused_adam, pieces
from tests.optim.problems import Regression, batches
from tests.optim.test_rules import CASES, compare

pytestmark = pytest.mark.device


@pytest.mark.parametrize(("rows", "threads"), [(8, 1), (137, 3), (400, 1)])
def test_wide_layers_get_the_gradient_of_jax(rng, rows, threads, monkeypatch):
    """No side divides into bands. One matrix is also used transposed, and one is no parameter."""
    monkeypatch.setattr(calling, "threads_for", lambda work, most: min(most, threads))
    shapes = [(3, 330), (330, 420), (330, 2), (330, 420)]
    *values, fixed = [rng.normal(0, 0.1, shape).astype("float32") for shape in shapes]
    params, x, data = list(map(lib.shared, values)), T.fmatrix(), rng.normal(size=(rows, 3)).astype("float32")

    def loss(np_, x, w, fixed):
        first = np_.tanh(np_.dot(x, w[0]))
        second = np_.tanh(np_.dot(first, w[1]) + np_.dot(first, fixed))
        return (np_.dot(np_.tanh(np_.dot(second, w[1].T)), w[2]) ** 2).mean()

    optimizer = ao.A2cOptimizer(0.1)
    optimizer.initialize([x], loss(T, x, params, lib.shared(fixed)), None, params)
    expected = jax.jit(jax.grad(lambda w: loss(jnp, data, w, fixed)))(values)
    for ours, theirs in zip(optimizer.gradients([data]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("rows", [2, 9])
def test_a_wide_layer_after_a_relu_may_skip_its_zeros(rng, rows):
    """The first pieces of the matrix are not needed at all."""
    x, w, data = T.fmatrix(), T.fmatrix(), rng.integers(-5, 3, (rows, 700)).astype("float32")
    data[:, :150], weights = -1, rng.integers(-3, 4, (700, 210)).astype("float32")
    found = ao.compile_function([x, w], T.dot(T.switch(x > 0, x, 0), w))(data, weights)
    np.testing.assert_array_equal(found, np.maximum(data, 0) @ weights)


@pytest.fixture
def in_pieces(monkeypatch):
    """Regression's first matrix is then a piece, and the rest another."""
    monkeypatch.setattr(pieces, "_LARGE_PART", 15)
    monkeypatch.setattr(pieces, "are_written_in_place", lambda: True)


@pytest.fixture
def fused(monkeypatch):
    """Adam's kernel takes even Regression, on three threads. The list has an entry for each trace of it."""
    if not (calling.is_allowed() and fused_adam.library()):
        pytest.skip("The kernel is for one CPU device, and needs a compiler.")
    traces, apply = [], fused_adam.apply
    monkeypatch.setattr(fused_adam, "_SHORTEST", 1)
    monkeypatch.setattr(fused_adam, "apply", lambda *arguments: traces.append(None) or apply(*arguments))
    monkeypatch.setattr(calling, "threads_for", lambda work, most: min(most, 3))
    yield
    assert traces


def compare_with_decay_and_clip(method, arguments, reference):
    decay = 0.2 * (method != "adamw")
    compare(
        optax.chain(optax.add_decayed_weights(decay), optax.clip_by_global_norm(3), reference),
        decay=decay,
        update_method=method,
        update_method_args={"weight_decay": decay} | arguments,
        grad_norm_clip=3,
    )


@pytest.mark.graphless
@pytest.mark.parametrize("case", [CASES[n] for n in (0, 6, 9, 10)])
def test_an_update_in_pieces_equals_optax(case, in_pieces):
    compare_with_decay_and_clip(*case)


@pytest.mark.core
@pytest.mark.parametrize("case", CASES[9:11])
def test_fused_adam_in_pieces_equals_optax(case, in_pieces, fused):
    compare_with_decay_and_clip(*case)


@pytest.mark.graphless
def test_fused_adam_on_a_whole_vector_equals_the_formula(fused):
    compare(CASES[7][2], update_method="adam")


@pytest.mark.graphless
def test_fused_adam_leaves_the_given_state_alone_and_has_a_derivative(fused):
    """Adam's first step is −rate·sign(g), whose derivative by the rate is −sign(g)."""
    learner, [batch] = Regression().optimizer(update_method="adam").learner(), batches(1)
    state = learner.init()
    before, signs = np.array(state.params), np.sign(learner.gradient(state, batch)[1].vector)

    def after(rate):
        return learner.step(state, batch, rate=rate)[0].params

    rates = jnp.array([0.1, 0.3])
    np.testing.assert_allclose(jax.vmap(after)(rates), before - rates[:, None] * signs, atol=1e-4)
    np.testing.assert_allclose(jax.jacfwd(after)(0.1), -signs, atol=1e-3)
    np.testing.assert_array_equal(state.params, before)


@pytest.mark.graphless
@pytest.mark.parametrize("way", ["in_pieces", "fused"])
def test_a_rearranged_update_skips_a_nan(way, request):
    request.getfixturevalue(way)
    optimizer, [(x, y)] = Regression().optimizer(update_method="adam"), batches(1)
    optimizer.optimize([x, y])
    before = optimizer.state_dict()
    optimizer.optimize([x, y * np.nan])
    changed = [key for key, value in optimizer.state_dict().items() if not np.array_equal(value, before[key])]
    assert changed == ["skipped", "skipped_in_a_row"]
