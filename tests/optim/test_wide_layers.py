"""Large matrices, whose products and updates are rearranged for speed on CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.graph.kernels import calling
from accel_opt.optim import pieces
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


@pytest.fixture
def in_pieces(monkeypatch):
    """Regression's first matrix is then a piece, and the rest another."""
    monkeypatch.setattr(pieces, "_LARGE_PART", 15)
    monkeypatch.setattr(pieces, "pay", lambda parts: True)


@pytest.mark.graphless
@pytest.mark.parametrize(("method", "arguments", "reference"), [CASES[n] for n in (0, 6, 9, 10)])
def test_an_update_in_pieces_equals_optax(method, arguments, reference, in_pieces):
    decay = 0.2 * (method != "adamw")
    compare(
        optax.chain(optax.add_decayed_weights(decay), optax.clip_by_global_norm(3), reference),
        decay=decay,
        update_method=method,
        update_method_args={"weight_decay": decay} | arguments,
        grad_norm_clip=3,
    )


@pytest.mark.graphless
def test_an_update_in_pieces_skips_a_nan(in_pieces):
    optimizer, [(x, y)] = Regression().optimizer(update_method="adam"), batches(1)
    optimizer.optimize([x, y])
    before = optimizer.state_dict()
    optimizer.optimize([x, y * np.nan])
    changed = [key for key, value in optimizer.state_dict().items() if not np.array_equal(value, before[key])]
    assert changed == ["skipped", "skipped_in_a_row"]
