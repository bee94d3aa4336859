"""Shared variables in both modes, and state dicts."""

import gc
import itertools
import signal
import sys

import numpy as np
import pytest
import safetensors.numpy

import accel_opt as ao
from accel_opt.graph import T, lib
from tests.optim.problems import Regression, batches, lasagne_momentum, linear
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
        (lambda state: state.update(format=2), "format 2"),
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
