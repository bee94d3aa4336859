"""Shared variables in both modes, and state dicts."""

import gc
import itertools
import signal
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import accel_opt as ao
from accel_opt import _portions
from accel_opt.graph import T, lib
from tests.optim.problems import Regression, batches, flat, lasagne_momentum, linear, restless
from tests.ranks import ROOT
from tests.reference import library_function

pytestmark = pytest.mark.device
LARGE = 100_000
both_modes = pytest.mark.parametrize("mode", ["host", "device"])


@pytest.mark.parametrize("strategy", ["single", "sync"])
def test_host_variables_stay_true_in_both_directions(strategy):
    w, optimizer = linear(size=LARGE, strategy=strategy)
    other = ao.A2cOptimizer(1, update_method="sgd")
    other.initialize([], 100 * w.sum(), None, [w])
    read = library_function([], w[-1] + 0)
    changes = [
        (lambda: None, -1),
        (lambda: w.set_value(np.full(LARGE, 5, "float32")), 4),
        (lambda: w.get_value(borrow=True).fill(7), 6),
        (library_function([], updates={w: w * 2}), 11),
        (ao.compile_function([], updates={w: w * 2}), 21),
        (lambda: other.optimize([]), -80),
    ]
    for change, expected in changes:
        change()
        optimizer.optimize([[1]])
        assert read() == w.get_value()[0] == expected


def test_device_parameters_are_seen_and_updated_by_compiled_functions():
    w, b, g = lib.shared(np.zeros(LARGE, "float32")), lib.shared(np.float32(0)), T.fvector()
    act, stock = ao.compile_function([], w[0] + b), library_function([], w[0] + b)
    assert act() == 0
    optimizer = ao.A2cOptimizer(1, update_method="sgd", shared_variables="device")
    optimizer.initialize([g], (w.sum() + b) * g.sum(), None, [w, b])
    optimizer.optimize([[1]])
    assert (act(), stock()) == (-2, 0)
    ao.compile_function([], updates={b: b * 10})()
    optimizer.optimize([[1]])
    optimizer.pull()
    assert act() == stock() == -13
    b.set_value(np.float32(100))
    optimizer.optimize([[1]])
    optimizer.close()
    assert act() == stock() == 96


@both_modes
def test_a_target_copy_and_a_snapshot_outlive_later_steps(mode):
    w, target = (lib.shared(np.zeros(LARGE, "float32")) for _ in range(2))
    optimizer = ao.DqnOptimizer(1, update_method="sgd", shared_variables=mode)
    optimizer.initialize([], (w * (target + 1)).sum(), [w], w)
    copy = ao.compile_function([], updates={target: w})
    optimizer.optimize([])
    optimizer.optimize([])
    copy()
    snapshot = optimizer.state_dict()
    priorities, _ = optimizer.optimize([])
    optimizer.optimize([])
    assert (w.get_value()[0], target.get_value()[0], priorities[0], snapshot["params/0:"][0]) == (
        0,
        -2,
        -2,
        -2,
    )
    target.set_value(np.full(LARGE, 4, "float32"))
    optimizer.optimize([])
    assert w.get_value()[0] == -5


@both_modes
def test_a_device_parameter_belongs_to_one_live_optimizer(mode):
    problem = Regression()
    first = problem.optimizer(shared_variables="device")
    first.optimize(*batches(1))
    trained = problem.values()
    with pytest.raises(ValueError, match="w1 belongs to another optimizer"):
        problem.optimizer(shared_variables=mode)
    del first
    gc.collect()
    problem.optimizer(shared_variables=mode)
    np.testing.assert_array_equal(problem.values(), trained)


@both_modes
@pytest.mark.parametrize("method", ["adam", lasagne_momentum])
def test_a_loaded_state_continues_exactly(mode, method):
    options = {"update_method": method, "shared_variables": mode, "lr_mult": ao.schedules.linear(steps=8)}
    first, second = (Regression(seed, names=["w", None, "w", None]) for seed in (0, 1))
    original, restored = first.optimizer(**options), second.optimizer(**options)
    for batch in batches(3):
        original.optimize(batch)
    restored.load_state_dict(safetensors.numpy.load(safetensors.numpy.save(original.state_dict())))
    assert [original.optimize(b) for b in batches(3)] == [restored.optimize(b) for b in batches(3)]
    np.testing.assert_array_equal(first.values(), second.values())


@pytest.mark.filterwarnings("ignore:Setting default_update")
def test_a_state_dict_holds_the_shuffling_the_noise_and_what_the_loss_updates(rng):
    (original, *variables), (restored, *others) = (
        restless(ao.PpoOptimizer, seed, seed=np.random.Generator(np.random.MT19937(seed)), minibatch_size=2)
        for seed in (0, 1)
    )
    data = [rng.normal(size=(6, 2))]
    original.optimize(data)
    state = safetensors.numpy.load(safetensors.numpy.save(original.state_dict()))
    with pytest.raises(ValueError, match="random/shuffle is damaged"):
        restored.load_state_dict(state | {"worker/0/random/shuffle": np.zeros(3, np.uint8)})
    with pytest.raises(ValueError, match="lacks.*mean"):
        restored.load_state_dict({key: value for key, value in state.items() if "mean" not in key})
    restored.load_state_dict({key: value for key, value in state.items() if "worker" not in key} | {"format": 1})
    assert others[0].get_value().all() and not others[1].get_value().any()
    restored.load_state_dict(state)
    np.testing.assert_array_equal(restored.optimize(data), original.optimize(data))
    for found, expected in zip(others, variables, strict=True):
        np.testing.assert_array_equal(found.get_value(), expected.get_value())


@pytest.mark.graphless
@both_modes
def test_a_large_state_is_loaded_in_portions_that_cross_the_parameters(mode, monkeypatch, rng):
    monkeypatch.setattr(_portions, "BYTES", 4 * 7)
    optimizer = Regression().optimizer(update_method="adam", shared_variables=mode)
    state = {key: rng.random(x.shape, "f4") if ":" in key else x for key, x in optimizer.state_dict().items()}
    optimizer.load_state_dict(state)
    np.testing.assert_equal(optimizer.state_dict(), state)


@pytest.mark.graphless
def test_a_parameter_that_is_a_mask_keeps_its_infinity():
    w, optimizer = lib.shared(np.array([1, -np.inf], "float32")), ao.A2cOptimizer(1)
    optimizer.initialize([], T.exp(w).sum(), None, [w])
    optimizer.load_state_dict(optimizer.state_dict() | {"params/0:": [2, -np.inf]})
    assert w.get_value().tolist() == [2, -np.inf]


@pytest.mark.graphless
def test_values_that_are_set_go_to_the_device_together(monkeypatch):
    problem, sent = Regression(), []
    optimizer = problem.optimizer(0, shared_variables="device")
    optimizer.optimize(*batches(1))
    monkeypatch.setattr("accel_opt.graph.residency.to_device", lambda x: sent.append(x) or jax.numpy.array(x))
    for param, value in zip(problem.params, problem.initial, strict=True):
        param.set_value(value + 1)
    np.testing.assert_array_equal(problem.values(), flat(problem.initial) + 1)
    optimizer.optimize(*batches(1))
    np.testing.assert_array_equal([*sent, problem.values()], [flat(problem.initial) + 1] * 2)


def test_a_state_dict_of_format_1_loads():
    w, optimizer = linear(0.01, size=2, update_method="adam")
    optimizer.load_state_dict(safetensors.numpy.load_file(ROOT / "tests/fixtures/state_dict_1.safetensors"))
    optimizer.optimize([[1]])  # The file holds three such steps, and Adam moves by the rate in each.
    assert (optimizer.steps, w.get_value().tolist()) == (4, pytest.approx([-0.04] * 2, rel=1e-5))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("adam/v/0:w"), "lacks.*adam/v/0:w"),
        (lambda state: state.update({"adam/v/0:w": np.ones(3)}), r"adam/v/0:w has shape \(3,\)"),
        (lambda state: state.update(format=3), "format 3"),
        (lambda state: state.update({"params/0:w": np.nan}), "params/0:w holds NaN or infinity"),
        (lambda state: state.update({"adam/v/0:w": np.inf}), "adam/v/0:w holds NaN or infinity"),
        (lambda state: state.update({"adam/m/0:w": 1e300}), "too large for float32"),
        (lambda state: state.update({"adam/t": -1}), "the count adam/t is -1"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(edit, message):
    w, optimizer = linear(update_method="adam")
    state = optimizer.state_dict() | {"params/0:w": np.float32(9), "steps": 7}
    edit(state)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert (w.get_value(), optimizer.steps) == (0, 0)


@pytest.mark.timeout(method="thread")
def test_an_interrupt_during_a_step_loses_no_state():
    w, optimizer = linear(size=2_000_000, update_method="momentum", shared_variables="device")
    optimizer.optimize([[1]])
    previous = signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    try:
        for delay in np.linspace(0.002, 0.01, 10):
            with pytest.raises(SystemExit):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in itertools.count():
                    optimizer.optimize([[1]])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert optimizer.state_dict()["momentum/velocity/0:w"][0] > 1 > w.get_value()[0]


def test_changes_on_the_host_are_not_lost_in_device_mode():
    w, optimizer = linear(size=2, shared_variables="device")
    w.get_value(borrow=True).fill(7)
    optimizer.optimize([[1]])
    double = lib.function([], updates={w: 2 * w}, mode="FAST_COMPILE")
    double()
    optimizer.optimize([[1]])
    assert w.get_value().tolist() == [11, 11]
    optimizer.optimize([[1]])
    double()
    with pytest.raises(RuntimeError, match="opt.pull"):
        optimizer.optimize([[1]])
    assert w.get_value().tolist() == [10, 10]
