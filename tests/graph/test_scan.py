"""Scans against Python loops under jax.grad. Aesara's pure-Python scan gets gradients wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib

pytestmark = pytest.mark.device


def recurrent(x, w, keep=4):
    states = [w[0]]
    for t, row in enumerate(x):
        state = jnp.tanh(states[-1] @ w + row)
        states.append(jax.lax.stop_gradient(state) if t < len(x) - keep else state)
    return jnp.stack(states[1:])


def two_taps(x, w):
    states = [x[0], x[1]]
    for _ in range(4):
        states.append(states[-2] * states[-1] + w[0, 0])
    return jnp.stack(states[2:])


def backwards(x, w):
    sums = jnp.cumsum(jnp.concatenate([w[:1], x[::-1]]), axis=0)
    return (sums[:-1] * x[::-1]).sum(1)


def step(row, state, w):
    return T.tanh(state @ w + row)


CASES = {
    "recurrent": (lambda x, w: lib.scan(step, x, w[0], w)[0], recurrent),
    "last state": (lambda x, w: lib.scan(step, x, w[0], w)[0][-1], lambda x, w: recurrent(x, w)[-1]),
    "truncated": (
        lambda x, w: lib.scan(step, x, w[0], w, truncate_gradient=2)[0],
        lambda x, w: recurrent(x, w, keep=2),
    ),
    "two taps": (
        lambda x, w: lib.scan(lambda a, b: a * b + w[0, 0], None, {"initial": x[:2], "taps": [-2, -1]}, n_steps=4)[0],
        two_taps,
    ),
    "backwards": (
        lambda x, w: lib.scan(lambda r, h: [h + r, (h * r).sum()], x, [w[0], None], go_backwards=True)[0][1],
        backwards,
    ),
    "shapes inside": (
        lambda x, w: lib.scan(lambda r, m: m[T.arange(m.shape[0]), 1] * r[: w.shape[0]], x, None, w)[0],
        lambda x, w: w[:, 1] * x,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, rng):
    build, loop = CASES[name]
    x, w = T.fmatrix(), T.fmatrix()
    y = build(x, w)
    values = rng.normal(size=(4, 3)).astype("float32"), rng.normal(size=(3, 3)).astype("float32")
    results = ao.compile_function([x, w], [y, *lib.grad(T.sin(y).sum(), [x, w])])(*values)
    gradients = jax.jit(jax.grad(lambda x, w: jnp.sin(loop(x, w)).sum(), (0, 1)))(*values)
    for result, expected in zip(results, [jax.jit(loop)(*values), *gradients], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_a_shared_variable_updated_by_the_steps():
    total, x = lib.shared(0.0), T.dvector()
    _, updates = lib.scan(lambda item: {total: total * 2 + item}, x)
    ao.compile_function([x], updates=updates)([1, 2, 3])
    assert total.get_value() == 11
