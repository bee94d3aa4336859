"""What compiled steps must not hide: bad indices, failed assertions, overflowing norms and rounded inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, conv2d, cpu, lib
from accel_opt.graph.library import module
from tests.optim.problems import linear

STRATEGIES = ["single", ao.Sync(sharded=True), "async", ao.Async(sync_period=1)]
Assert = module("raise_op").Assert


def started(inputs, loss, w, method="sgd", **options):
    optimizer = ao.A2cOptimizer(1, update_method=method, **options)
    optimizer.initialize(inputs, loss, None, [w])
    return optimizer


def table(**options):
    w, action = lib.shared(np.zeros(6, "float32")), T.ivector("action")
    loss = w[3 * T.arange(2) + action].sum()
    return w, started([action], Assert("no negative action")(loss, (action >= 0).all()), w, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fault_raises_and_the_next_step_is_the_first(strategy):
    w, optimizer = table(strategy=strategy, method="adam")
    with optimizer:
        with pytest.raises(IndexError, match="length 6.*'action'"):
            optimizer.optimize([[0, 5]])
        with pytest.raises(AssertionError, match="no negative action"):
            optimizer.optimize([[0, -1]])
        with pytest.raises(IndexError):
            optimizer.gradients([[0, 5]])
        with pytest.raises(IndexError):
            optimizer.optimize_many([[[0, 1], [0, 5]]])
    assert (optimizer.steps, optimizer.skipped_steps) == (1, 0)
    np.testing.assert_allclose(w.get_value(), [-1, 0, 0, 0, -1, 0], atol=1e-5)


def test_a_learners_function_leaves_its_fault_in_the_state():
    w, optimizer = table()
    pure, i = optimizer.learner(), T.ivector()
    mark = pure.function([i], updates={w: T.inc_subtensor(w[i], 1)})
    state = jax.lax.scan(mark, pure.init(), jnp.array([[0, 1], [2, 6]]))[0]
    with pytest.raises(IndexError):
        pure.commit(pure.step(state, [[0, 0]])[0])
    assert w.get_value().tolist() == [1, 1, 0, 0, 0, 0]


def test_an_index_behind_an_ifelse_is_no_fault_of_the_gradient():
    w, i = lib.shared(np.zeros(2, "float32")), T.iscalar()
    started([i], module("ifelse").ifelse(i < 2, w[i], w.sum()), w).optimize([7])
    assert w.get_value().tolist() == [-1, -1]


def test_an_assertion_in_a_rule():
    w, optimizer = linear(
        update_method=lambda grads, params, rate: {params[0]: params[0] - Assert("small")(grads[0], grads[0] < 5)}
    )
    with pytest.raises(AssertionError, match="small"):
        optimizer.optimize([[7]])
    assert (w.get_value(), optimizer.steps) == (0, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_gradient_whose_norm_overflows_is_clipped(strategy):
    w, x = lib.shared(np.zeros(4, "float32")), T.fscalar()
    with started([x], x * T.sin(w).sum(), w, "adam", grad_norm_clip=1, strategy=strategy, statistics=True) as optimizer:
        assert optimizer.optimize([1e20])[1] == pytest.approx(2e20)
        np.testing.assert_allclose(optimizer.state_dict()["adam/m/0:"], 0.05, rtol=1e-5)
        optimizer.optimize([np.inf])
    assert (optimizer.steps, optimizer.skipped_steps) == (1, 1)


@pytest.mark.graphless
@pytest.mark.parametrize(("strategy", "size"), list(zip(STRATEGIES, [8, 10_000] * 2, strict=True)))
def test_an_unclipped_gradient_is_applied_as_long_as_each_square_fits(strategy, size):
    w, g = lib.shared(np.zeros(size, "float32")), T.fvector()
    with started([g], (w * g).sum(), w, "adam", strategy=strategy) as optimizer:
        assert optimizer.optimize([[1.8e19] * size])[1] == pytest.approx(size**0.5 * 1.8e19, rel=1e-4)
        with pytest.raises(ao.NonFiniteError, match="squares overflow.*grad_norm_clip"):
            optimizer.optimize([[1.9e19] + [0] * (size - 1)])
        optimizer.optimize([[1.9e19] * (size - 1) + [np.inf]])
    assert (optimizer.steps, optimizer.skipped_steps) == (1, 1)
    np.testing.assert_allclose(w.get_value(), -1, rtol=1e-5)  # Adam's first step is the rate.


@pytest.mark.parametrize(("dtype", "huge"), [("float32", 3e38), ("float64", 1e308)])
def test_so_is_one_whose_norm_is_beyond_the_dtype(dtype, huge):
    w, x = lib.shared(np.zeros(4, dtype)), T.scalar(dtype=dtype)
    started([x], x * w.sum(), w, grad_norm_clip=1).optimize([huge])
    np.testing.assert_allclose(w.get_value(), -0.5, rtol=1e-6)


@pytest.mark.graphless
@pytest.mark.parametrize("on_cpu", [True, False])
def test_so_is_one_of_a_single_element_and_also_in_a_gpus_way(monkeypatch, on_cpu):
    monkeypatch.setattr("accel_opt.optim.update.cpu.in_use", lambda: on_cpu)
    w, x = lib.shared(np.zeros(1, "float32")), T.fscalar()
    optimizer = started([x], x * w.sum(), w, grad_norm_clip=1)
    assert [optimizer.optimize([value])[1] for value in (2e19, 0.5)] == pytest.approx([2e19, 0.5])
    np.testing.assert_allclose(w.get_value(), -1.5, rtol=1e-6)


ELAPSED = {
    "cast": lambda w, start, end: (w * (end - start).astype("float32")).sum(),
    "in a longer sum": lambda w, start, end: (w - (start - end) - 1).sum(),
    "picked": lambda w, start, end: w[0] * (end - start)[T.argmax(w)],
    "in a scan": lambda w, start, end: lib.scan(lambda a, b, w: w * (b - a), [start, end], non_sequences=w)[0].sum(),
}


@pytest.mark.parametrize("form", ELAPSED)
def test_float64_inputs_are_subtracted_whole(form):
    w, start, end = lib.shared(np.ones(1, "float32")), T.dvector("start"), T.dvector("end")
    optimizer = started([start, end], ELAPSED[form](w, start, end), w)
    pure, clock = optimizer.learner(), [np.array([1.7e9]), np.array([1.7e9 + 0.5])]
    state, (loss, _) = pure.step(pure.init(), clock)
    assert loss == optimizer.optimize(clock)[0] == 0.5 and loss.dtype == np.float32
    assert state.params == w.get_value()
    with pytest.raises(TypeError, match="'start'.*float64"):
        jax.jit(pure.step)(state, clock)


def test_integer_inputs_are_subtracted_whole():
    w, start, end = lib.shared(np.float32(0)), T.lscalar(), T.lscalar()
    assert started([start, end], w + (end - start), w).optimize([2**40, 2**40 + 3])[0] == 3


def test_float64_inputs_that_meet_a_parameter_at_once_run_in_a_users_jit():
    w, x = lib.shared(np.ones(2, "float32")), T.dvector()
    pure = started([x], ((w - x / 2) ** 2).sum(), w).learner()
    assert jax.jit(pure.step)(pure.init(), [np.zeros(2)])[1][0] == 2


def test_what_older_jax_can_miscompile_is_refused_in_a_users_jit(monkeypatch):
    w, x, images = lib.shared(np.ones((1, 1, 1, 1), "float32")), T.ftensor4(), [np.ones((1, 1, 4, 4), "float32")]
    y = conv2d(x, w, stride=2)
    slope = lib.grad(y.sum(), x)
    first, second = (started([x], loss, w).learner() for loss in (conv2d(y, w, stride=2).sum(), (slope * slope).sum()))
    monkeypatch.setattr(cpu, "has_bad_emitters", lambda: True)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert jax.jit(first.step)(first.init(), images)[1] == (1, 2)
    with pytest.raises(RuntimeError, match="second derivative"):
        jax.jit(second.step)(second.init(), images)
    assert second.jit(lambda state: second.step(state, images))(second.init())[1] == (4, 8)
