"""The async strategy with one worker, which has to equal the single strategy."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.optim.central_rule import CentralRule
from accel_opt.optim.groups import Groups
from accel_opt.optim.rules import RULES
from accel_opt.optim.vector import Layout
from accel_opt.sync.stores import Counts, Reply
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear

pytestmark = [pytest.mark.device, pytest.mark.aesara]
STORES = ["shared_memory", "server"]
ARGUMENTS = {"rmsprop": {"centered": True, "momentum": 0.5, "initial_accumulator": 1}}


@pytest.fixture(scope="module", autouse=True)
def _compile_each_function_once(tmp_path_factory):
    """Most cases differ only in the store or the chunks."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    usual = {name: getattr(jax.config, name) for name in settings}
    use(settings)
    yield
    use(usual)


def train(rule, strategy, steps=7, dtype="float64", **options):
    """The final parameters, and the state dict. The loss is small, since each call compiles it."""
    w, x = lib.shared(np.linspace(-1, 1, 100, dtype=dtype), "w"), T.vector("x", dtype=dtype)
    arguments = ARGUMENTS.get(rule, {}) | {"weight_decay": 0.1}
    options |= {"update_method": rule, "update_method_args": arguments, "grad_norm_clip": 12, "strategy": strategy}
    with ao.A2cOptimizer(0.05, **options) as optimizer:
        optimizer.initialize([x], ((w - x) ** 2).sum(), None, [w], lr_mult=ao.schedules.linear(steps=10))
        results = optimizer.optimize_many([np.random.default_rng(0).normal(scale=0.2, size=(steps, 100))])
    return {"w": w.get_value(), "results": np.array(results)} | optimizer.state_dict()


@functools.cache
def single(rule):
    return train(rule, "single")


def assert_equal_states(actual, expected, atol=1e-12):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, rtol=atol, atol=atol, err_msg=key)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("chunks", [1, 3, 7])
@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if rule.elementwise])
def test_one_worker_equals_single(rule, chunks, store):
    assert_equal_states(train(rule, ao.Async(chunks, store=store)), single(rule))


def test_a_chunk_for_every_value():
    assert_equal_states(train("adam", ao.Async(100)), single("adam"))


@pytest.mark.parametrize(
    ("rule", "period", "chunks", "store", "mode"),
    [
        ("adam", 1, 1, "shared_memory", "host"),
        ("adam", 3, 3, "shared_memory", "device"),
        ("adam", 3, 7, "server", "host"),
        ("adamw", 50, 3, "server", "device"),
    ],
)
def test_a_sync_period_equals_plain_adam_with_its_trailing_steps(rule, period, chunks, store, mode):
    strategy = ao.Async(chunks, store=store, sync_period=period)
    assert_equal_states(train(rule, strategy, shared_variables=mode), single(rule))


@pytest.mark.parametrize(("store", "mode"), [("shared_memory", "device"), ("server", "host")])
def test_elastic_averaging_against_numpy(store, mode):
    strategy = ao.Async(2, store=store, elastic_period=3, elastic_alpha=0.25)
    w, optimizer = linear(0.1, size=5, update_method="momentum", strategy=strategy, shared_variables=mode)
    local = centre = velocity = 0.0
    for step, g in enumerate(np.random.default_rng(0).normal(size=8), 1):
        optimizer.optimize([[g]])
        velocity = 0.9 * velocity + g
        local -= 0.1 * velocity
        if step % 3 == 0:
            local, centre = local - 0.25 * (local - centre), centre + 0.25 * (local - centre)
        np.testing.assert_allclose(w.get_value(), local, atol=1e-6)
        np.testing.assert_allclose(optimizer.state_dict()["params/0:w"], centre, atol=1e-6)
    optimizer.close()
    np.testing.assert_allclose(w.get_value(), centre + 0.25 * (local - centre), atol=1e-6)
    assert optimizer.steps == 8


@pytest.mark.parametrize(("store", "mode"), [("shared_memory", "device"), ("server", "host")])
def test_ppo_and_dqn_with_statistics(store, mode):
    def outcome(strategy):
        options = {"strategy": strategy, "shared_variables": mode, "statistics": True}
        problem, (batch,) = Regression(), batches(1)
        with problem.optimizer(kind=ao.PpoOptimizer, minibatch_size=4, seed=0, **options) as ppo:
            results = [*ppo.optimize(batch), *ppo.statistics().step_norms.values()]
        with ao.DqnOptimizer(0.01, **options) as dqn:
            dqn.initialize(problem.inputs, problem.loss, problem, abs(problem.errors))
            results += [*dqn.optimize(batch), dqn.statistics().step_norm, *dqn.statistics().grad_norms.values()]
        return flat([*results, problem.values()])

    np.testing.assert_allclose(outcome(ao.Async(store=store)), outcome("single"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"store": "server"}, {"sync_period": 2}])
def test_a_gradient_that_is_not_finite_is_dropped_and_counted(options):
    w, optimizer = linear(0.5, size=3, update_method="adam", strategy=ao.Async(**options), max_nonfinite=2)
    for g in (1, np.nan, 1, np.inf):
        optimizer.optimize([[g]])
    with pytest.raises(ao.NonFiniteError):
        optimizer.optimize([[np.nan]])
    optimizer.close()
    assert (optimizer.steps, optimizer.skipped_steps, optimizer.state_dict()["adam/t"]) == (2, 3, 2)
    np.testing.assert_allclose(w.get_value(), -1, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"store": "server"}, {"sync_period": 2}])
def test_a_state_dict_moves_between_strategies(options):
    (_, first), (w, second) = (
        linear(size=4, update_method="adam", strategy=s) for s in ("single", ao.Async(**options))
    )
    first.optimize_many([[[1], [3], [-2]]])
    second.optimize([[9]])
    second.load_state_dict(first.state_dict())
    assert_equal_states(second.state_dict(), first.state_dict(), atol=0)
    for optimizer in (first, second):
        optimizer.optimize_many([[[4], [5]]])
        optimizer.close()
    assert_equal_states(second.state_dict(), first.state_dict(), atol=1e-6)
    np.testing.assert_array_equal(w.get_value(), second.state_dict()["params/0:w"])


@pytest.mark.parametrize("mode", ["host", "device"])
@pytest.mark.parametrize("options", [{}, {"store": "server"}, {"sync_period": 2}])
def test_an_edit_between_steps_reaches_the_centre(options, mode):
    strategy = ao.Async(**options)
    w, optimizer = linear(size=100_000, update_method="adam", strategy=strategy, shared_variables=mode)
    with optimizer:
        optimizer.optimize([[1]])
        before = w.get_value()
        w.set_value(np.where(np.arange(100_000) == 7, np.float32(10), before))
        optimizer.optimize([[1]])
        ao.compile_function([], updates={w: T.inc_subtensor(w[8], 5)})()
    np.testing.assert_allclose(w.get_value()[6:9], [-2, 9, 3], rtol=1e-5)
    np.testing.assert_allclose(before, -1, rtol=1e-5)


@pytest.mark.parametrize("strategy", ["single", "sync", "async", ao.Async(store="server")])
def test_tally_worker_and_staleness_under_every_strategy(strategy):
    _, optimizer = linear(size=3, strategy=strategy)
    with optimizer:
        optimizer.optimize([[1]])
        assert [optimizer.tally(n) for n in (3, 0, 2**40)] == [3, 3, 2**40 + 3]
        with pytest.raises(ValueError, match="n must be an integer of at least 0"):
            optimizer.tally(-1)
    assert (optimizer.tally(0), optimizer.worker, optimizer.staleness.max) == (2**40 + 3, 0, 0)
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.tally(1)


@pytest.mark.parametrize("options", [{}, {"store": "server"}, {"sync_period": 2}])
def test_the_central_state_outlives_an_exception(options):
    (_, alone), (w, optimizer) = (
        linear(size=3, update_method="adam", strategy=s, shared_variables="device")
        for s in ("single", ao.Async(**options))
    )
    for each in (alone, optimizer):
        with pytest.raises(KeyboardInterrupt), each:
            each.optimize_many([[[2], [-1], [5]]])
            raise KeyboardInterrupt
    assert_equal_states(optimizer.state_dict(), alone.state_dict(), atol=1e-6)
    np.testing.assert_array_equal(w.get_value(), optimizer.state_dict()["params/0:w"])


def test_a_state_dict_has_the_edits_and_the_steps_of_an_unfinished_period():
    w, optimizer = linear(size=2, update_method="adam", strategy=ao.Async(1, sync_period=5))
    with optimizer:
        optimizer.optimize_many([[[1], [1]]])
        w.set_value(np.array([7, w.get_value()[1]], "float32"))
        state = optimizer.state_dict()
    assert (state["steps"], state["adam/t"]) == (2, 2)
    np.testing.assert_allclose(state["params/0:w"], [7, -2], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_update_chunks": 0}, "n_update_chunks must be an integer of at least 1"),
        ({"store": "sharedmemory"}, "Did you mean 'shared_memory'"),
        ({"max_staleness": -1}, "max_staleness must be"),
        ({"sync_period": 2, "elastic_period": 2}, "Set only one"),
        ({"elastic_period": 2, "elastic_alpha": 1.5}, "elastic_alpha must be a number above 0 and below 1"),
        ({"elastic_period": 2, "max_staleness": 1}, "Unset max_staleness"),
        ({"connect": "localhost"}, "must be like tcp://"),
        ({"connect": "localhost:1", "store": "shared_memory"}, "Leave store out"),
        ({"keys": "folder"}, "Set connect"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ao.Async(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "async", "update_method": lasagne_momentum}, "cannot run the update_method lasagne_momentum"),
        ({"strategy": "async", "update_method": "muon"}, "cannot run the update_method muon"),
        ({"strategy": "async", "update_method": optax.lamb(1)}, "cannot run the update_method optax"),
        ({"strategy": ao.Async(sync_period=2)}, "needs adam, adamw or radam, not sgd"),
        ({"strategy": ao.Async(5)}, "Set n_update_chunks to between 1 and 4"),
    ],
)
def test_refused_combinations(options, message):
    with pytest.raises(ValueError, match=message):
        linear(size=4, **options)


def test_chunks_with_different_clocks_give_one_bias_correction():
    """After t gradients of 1, Adam's m is 1 − β₁ᵗ and its v is 1 − β₂ᵗ."""
    parameters = [lib.shared(np.zeros(2))]
    central = CentralRule(ao.Async(2, sync_period=4), RULES["adam"](), Layout(parameters), Groups([], parameters))
    rows = 1 - np.array([[1], [0.9], [0.999]]) ** [4, 8]
    state = central.state_in(Reply(rows, Counts(), clock=8, behind=[(slice(0, 1), 4)]))
    assert_equal_states(state, {"m": 1 - 0.9**8, "v": 1 - 0.999**8, "t": 8})
