"""Scans against Python loops under jax.grad. Aesara's pure-Python scan gets gradients wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import LoweringError, T, lib
from accel_opt.graph.library import module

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


def test_a_buffer_that_the_library_has_cut_holds_the_last_steps():
    start = T.dvector()
    (numbers, squares), _ = lib.scan(
        lambda a, b: [a + b, b * b], None, [{"initial": start, "taps": [-2, -1]}, None], n_steps=8
    )
    rewrite = module("graph.rewriting.utils").rewrite_graph
    with lib.config.change_flags(cxx=""):
        cut = rewrite([numbers[-3:], squares[-2:]], include=["canonicalize", "scan_save_mem"], clone=False)
    assert [each.tolist() for each in ao.compile_function([start], cut)([1, 1])] == [[21, 34, 55], [21**2, 34**2]]


def test_a_state_that_depends_on_no_parameter_keeps_its_digits():
    w, start, ticks = lib.shared(np.float32(1)), T.dscalar("start"), T.dvector("ticks")

    def step(tick, clock, total, start, w):
        return clock + tick, total + w * (clock + tick - start)

    (clocks, totals), _ = lib.scan(step, ticks, [start, T.zeros((), "float64")], [start, w])
    optimizer = ao.A2cOptimizer(1.0, update_method="sgd")
    optimizer.initialize([start, ticks], totals[-1] + w * (clocks[-1] - start), None, [w])
    assert optimizer.optimize([1.7e9, [0.25, 0.5]])[0] == 1.75 and w.get_value() == -0.75


def test_a_channels_op_runs_once_for_each_step_or_is_refused():
    channel, x, w = ao.Channel("float64", (), 0, 0, "in a scan"), T.dvector(), T.dscalar()
    sent, _ = lib.scan(lambda item, w: T.sin(channel.graph_send(item * w)), x, non_sequences=w)
    ao.compile_function([x, w], [sent, lib.grad(sent.sum(), w)])([1, 2], 3)
    channel.send(0.0)
    assert [channel.receive() for _ in range(3)] == [3, 6, 0]
    for step in (lambda item: item + channel.graph_send(w), lambda item: item + channel.graph_receive()):
        try:
            each_step = ao.compile_function([x, w], lib.scan(step, x)[0])
        except LoweringError as error:
            assert "moved it out of the loop" in str(error)
            continue
        for value in (5.0, 5.0):
            channel.send(value)
        assert each_step([1, 2], 5).tolist() == [6, 7]
