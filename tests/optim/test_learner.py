"""An optimizer as pure functions, within a user's own 32-bit JAX code."""

import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib
from tests.optim.kfac import reference
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear
from tests.ranks import ROOT

pytestmark = [pytest.mark.device, pytest.mark.newest]


def stacked(data):
    return [jnp.asarray(np.stack(column)) for column in zip(*data, strict=True)]


def in_stages(pure, state, arrays, **rate):
    state, grad, _ = pure.gradient(state, arrays)
    state, grad = pure.all_reduce(state, grad)
    state, chunk, _ = pure.update(state, grad, **rate)
    return pure.copy_params(state, chunk)


def assert_same(ours, theirs, atol=1e-6):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert ours[key].dtype == value.dtype
        np.testing.assert_allclose(ours[key], value, atol=atol, rtol=1e-5, err_msg=key)


def test_a_scan_of_steps_equals_optax_and_leaves_the_optimizer_alone():
    problem, data = Regression(), batches(6)
    options = {"update_method": "adam", "update_method_args": {"epsilon_after_correction": True}}
    optimizer = problem.optimizer(grad_norm_clip=1, lr_mult=ao.schedules.cosine(steps=8), **options)
    pure, before = optimizer.learner(), optimizer.state_dict()
    run = jax.jit(lambda state, arrays: jax.lax.scan(pure.step, state, arrays), donate_argnums=0)
    state, (losses, _) = run(pure.init(), stacked(data))

    chain = optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(0.05, 8)))
    params, expected = problem.initial, []
    moments = chain.init(params)
    for batch in data:
        loss, grads = jax.value_and_grad(problem.jax_loss)(params, *batch)
        updates, moments = chain.update(grads, moments)
        params, expected = optax.apply_updates(params, updates), [*expected, loss]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(flat(pure.unflatten(state.params)), flat(params), atol=1e-5)
    assert not jax.config.jax_enable_x64 and {leaf.dtype.itemsize for leaf in jax.tree.leaves(state)} == {4}
    assert_same(optimizer.state_dict(), before, atol=0)
    pure.commit(state)
    np.testing.assert_allclose(problem.values(), flat(params), atol=1e-5)
    assert optimizer.steps == optimizer.state_dict()["adam/t"] == 6


@pytest.mark.parametrize(
    "options",
    [
        {"update_method": "rmsprop", "shared_variables": "device", "statistics": True},
        {"update_method": lasagne_momentum},
        {"update_method": "adamw", "strategy": ao.Sync(accumulate=2, sharded=True)},
    ],
    ids=["built-in", "callable", "accumulating"],
)
def test_steps_stages_and_optimize_take_turns_on_one_state(options):
    data = batches(5)
    plain, mixed = (Regression().optimizer(lr_mult=ao.schedules.linear(steps=9), **options) for _ in range(2))
    for batch in data:
        plain.optimize(batch)
    mixed.optimize(data[0])
    pure = mixed.learner()
    pure.commit(in_stages(pure, pure.step(pure.init(), data[1])[0], data[2]))
    mixed.optimize(data[3])
    pure.commit(jax.jit(lambda state: in_stages(pure, state, data[4]))(pure.init()))
    assert_same(mixed.state_dict(), plain.state_dict())


def test_kfac_in_a_scan_takes_the_steps_of_numpy():
    net, data = reference.Net(), reference.batches(7)
    pure = net.optimizer().learner()
    pure.commit(jax.jit(lambda state: jax.lax.scan(pure.step, state, stacked(data))[0])(pure.init()))
    np.testing.assert_allclose(net.values(), reference.train(data)[0][-1], atol=2e-6)


def test_under_vmap_one_runs_nan_leaves_the_others_alone():
    w, optimizer = linear(max_nonfinite=2)
    pure = optimizer.learner()

    def run(gradients, rate):
        return jax.lax.scan(lambda state, g: pure.step(state, [g[None]], rate=rate), pure.init(), gradients)[0]

    nan = np.nan
    states = jax.vmap(run)(jnp.array([[1, 2, 3, 4], [1, nan, 3, nan], [1, nan, nan, 4]]), jnp.array([1, 0.5, 1]))
    assert states.params[:, 0].tolist() == [-10, -2, -1] and states.skipped.tolist() == [0, 2, 2]
    with pytest.raises(ValueError, match="one state"):
        pure.commit(states)
    with pytest.raises(ao.NonFiniteError, match="2 gradients in a row"):
        pure.commit(jax.tree.map(lambda array: array[2], states))
    assert (w.get_value(), optimizer.steps) == (-1, 1)


def test_a_gradient_that_is_changed_between_stages_is_the_one_clipped_and_applied():
    pure = linear(size=2, grad_norm_clip=1)[1].learner()
    state, grad, (loss,) = pure.gradient(pure.init(), [[7.0]])
    assert grad.vector.tolist() == [7, 7] and loss == 0
    state, chunk, norm = pure.update(*pure.all_reduce(state, grad._replace(vector=np.array([3, -4]))))
    assert norm == 5 and state.params.tolist() == [0, 0]
    np.testing.assert_allclose(pure.copy_params(state, chunk).params, [-0.6, 0.8], rtol=1e-6)
    with pytest.raises(ValueError, match=r"grad.vector must have shape \(2,\)"):
        pure.update(state, grad._replace(vector=np.zeros(3)))


def dqn():
    w, a, y = lib.shared(np.zeros((2, 3), "float32"), "w"), T.lvector("a"), T.dvector("y")
    error = y - w[T.arange(a.shape[0]), a]
    optimizer = ao.DqnOptimizer(1, update_method="sgd")
    optimizer.initialize([a, y], (error**2).sum() / 2, [w], abs(error))
    return w, optimizer


def test_a_graph_of_64_bit_types_runs_in_32_without_a_warning():
    pure = dqn()[1].learner()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        state, (priorities, loss) = jax.jit(pure.step)(pure.init(), [jnp.array([2, 0]), jnp.array([3.0, -4.0])])
    assert (state.params.tolist(), priorities.tolist(), loss) == ([0, 0, 3, -4, 0, 0], [3, 4], 12.5)
    with pytest.raises(ValueError, match="int32, which cannot hold"):
        pure.step(state, [np.array([2**40, 0]), np.zeros(2)])


def test_a_traced_index_out_of_range_blocks_every_later_update():
    w, optimizer = dqn()
    pure = optimizer.learner()
    state = jax.lax.scan(pure.step, pure.init(), [jnp.array([[0, 0], [3, 0], [1, 1]]), jnp.ones((3, 2))])[0]
    with pytest.raises(IndexError):
        pure.commit(state)
    assert w.get_value().tolist() == [[1, 0, 0]] * 2 and optimizer.steps == 1


def test_a_weight_of_zero_is_no_step():
    pure = linear()[1].learner()
    state, _ = jax.jit(pure.step)(pure.init(), [jnp.array([np.nan])], 0.0)
    assert (state.params[0], int(state.steps), state.skipped, state.fault) == (0, 0, 0, 0)


def test_functions_share_the_state_and_its_random_streams():
    w, target, x = lib.shared(np.ones(2, "float32"), "w"), lib.shared(np.zeros(2, "float32"), "target"), T.fscalar()
    optimizer = ao.A2cOptimizer(0.5, update_method="sgd")
    optimizer.initialize([x], x * ((w - target) ** 2).sum() / 2, None, [w])
    pure = optimizer.learner()
    copy, halve = pure.function([], updates={target: w}), pure.function([], updates={w: w / 2})
    draw = pure.function([x], {"noisy": w + x * RandomStream(0).normal(size=(2,), dtype="float32")})

    def one(state, _):
        state = copy(pure.step(state, [1.0])[0])[0]
        return draw(halve(state)[0], 1.0)

    state, drawn = jax.lax.scan(one, pure.init(), length=2)
    assert len(set(np.ravel(drawn["noisy"] - np.array([[0.25], [0.1875]])).tolist())) == 4
    first, again, other = (draw(pure.reseed(state, jax.random.key(n)), 1.0)[1]["noisy"].tolist() for n in (1, 1, 2))
    assert first == again != other
    pure.commit(state)  # w: 1, 0.5, 0.25, 0.375, 0.1875.
    assert (w.get_value().tolist(), target.get_value().tolist()) == ([0.1875] * 2, [0.375] * 2)


def test_one_learner_follows_the_parameters_of_another():
    actor, critic = lib.shared(np.float32(0), "actor"), lib.shared(np.float32(0), "critic")
    learners = []
    for param, loss in [(critic, (critic - 8) ** 2 / 2), (actor, (actor - critic) ** 2 / 2)]:
        learners.append(ao.Solver([], loss, "sgd", 0.5, vars_to_opt=[param]).learner())
    first, second = learners

    def one(states, _):
        ahead, loss = first.step(states[0], [])
        (value,) = first.get_values(ahead, [critic])
        return (ahead, second.step(second.set_values(states[1], {critic: value}), [])[0]), loss

    (ahead, behind), losses = jax.lax.scan(one, (first.init(), second.init()), length=2)
    assert (ahead.params[0], behind.params[0], losses.tolist()) == (6, 4, [32, 8])
    with pytest.raises(ValueError, match="actor is not a shared tensor in this learner"):
        first.get_values(ahead, [actor])


@pytest.mark.parametrize("start", [2**24 - 2, 2**31 - 2, 2**40])
def test_counts_and_schedules_go_on_where_32_bits_end(start):
    schedule = ao.schedules.piecewise_constant(boundaries=[start + 3], values=[1, 100])
    w, optimizer = linear(lr_mult=schedule, update_method="adam", update_method_args={"beta1": 0, "beta2": 0})
    optimizer.load_state_dict(optimizer.state_dict() | {"steps": start, "adam/t": start})
    pure = optimizer.learner()
    pure.commit(jax.lax.scan(pure.step, pure.init(), [jnp.ones((5, 1))])[0])
    assert optimizer.steps == start + 5 and w.get_value() == pytest.approx(-203)


def test_a_shared_rate_is_part_of_the_state_and_commit_does_not_undo_a_change_to_it():
    rate = lib.shared(np.float32(2), "rate")
    w, optimizer = linear(rate)
    pure = optimizer.learner()
    state = pure.init()
    rate.set_value(5)
    pure.commit(pure.step(state, [[1]])[0])
    assert (w.get_value(), rate.get_value()) == (-2, 5)


def test_what_cannot_be_pure_is_refused_by_name():
    pure = linear(lr_mult=lambda step: 3)[1].learner()
    with pytest.raises(ValueError, match="Pass rate="):
        pure.step(pure.init(), [[1]])
    assert in_stages(pure, pure.init(), [[1]], rate=4).params[0] == -4
    with pytest.raises(ValueError, match="async"), linear(size=3, strategy="async")[1] as optimizer:
        optimizer.learner()
    with pytest.raises(TypeError, match="float64.*32 bits"):
        Regression(dtype="float64").optimizer().learner()


@pytest.mark.graphless
@pytest.mark.parametrize(("name", "expected"), [("learner_scan", "2000 steps"), ("four_stages", "[ 1. -2.  3.]")])
def test_the_examples(name, expected, capsys):
    results = runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert expected in capsys.readouterr().out and min(results.get("losses", [0])) < 0.01
