"""Bad input gets a message that names it, and changes nothing."""

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from tests.optim.problems import Regression, batches, linear


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update_method": "adan"}, "rule 'adan'. Did you mean 'adam'.*rmsprop"),
        ({"update_method_args": {"beta_1": 0.5}}, "adam: 'beta_1'. Did you mean 'beta1'"),
        ({"update_method_args": {"beta2": 1}}, "beta2 must be a number of at least 0 and below 1"),
        ({"strategy": "ring"}, "strategy 'ring'.*single"),
        ({"shared_variables": "gpu"}, "shared_variables 'gpu'"),
        ({"grad_norm_clip": 0}, "grad_norm_clip must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"learning_rate": "1e-3"}, "learning_rate must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ao.PpoOptimizer(**{"learning_rate": 0.1} | options)


def test_a_failed_initialize_can_be_repeated():
    problem = Regression()
    inputs, loss, errors = problem.inputs, problem.loss, problem.errors
    optimizer = ao.DqnOptimizer(0.1, shared_variables="device")
    for arguments, message in [
        ((inputs, errors, problem, errors), "loss must be a scalar"),
        ((inputs[:1], loss, problem, errors), "needs y"),
        ((inputs, loss, [], errors), "no trainable parameters"),
        ((inputs, loss, [inputs[0]], errors), r"Parameter 0 \(x\) is not a shared variable"),
        ((inputs, loss, [*problem.params, lib.shared(1.0, "wide")], errors), "wide is float64"),
        ((inputs, loss, problem, None), "priority_expr must be a variable"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            optimizer.initialize(*arguments)
    with pytest.raises(RuntimeError, match="initialize"):
        optimizer.optimize(*batches(1))
    with optimizer:
        optimizer.initialize(inputs, loss, problem, errors)
        assert optimizer.optimize(*batches(1))[0].shape == (12,)
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.optimize(*batches(1))
    with pytest.raises(ValueError, match="no parameter belongs to a convolution"):
        ao.DqnOptimizer(0.1, scale_conv_grads=True).initialize(inputs, loss, problem, errors)


@pytest.mark.parametrize("strategy", ["single", "sync"])
@pytest.mark.parametrize("mode", ["host", "device"])
def test_bad_arrays_change_nothing(strategy, mode):
    w, obs, action = lib.shared(np.ones((3, 2), "float32"), "w"), T.fmatrix("obs"), T.ivector("action")
    optimizer = ao.A2cOptimizer(0.1, update_method="adam", strategy=strategy, shared_variables=mode)
    optimizer.initialize([obs, action], (obs @ w)[T.arange(obs.shape[0]), action].mean(), None, [w])
    good = np.ones((4, 3))
    optimizer.optimize([good, [0, 1, 1, 0]])
    before = optimizer.state_dict()
    for arrays, message in [
        ([good], "Expected 2 arrays"),
        (good, "a list with one array for each input"),
        ([np.ones((4, 5)), [0] * 4], r"'obs'\) \(4, 5\)"),
        ([good, [0] * 3], r"'action'\) \(3,\)"),
        ([good, [0]], "'action'.* has 1 row but .*'obs'.* has 4"),
        ([good, [[0]] * 4], r"'action'.*\(4, 1\)"),
        ([good, [0, 1, 2, 0]], "'action'.* indexes an axis of length 2"),
        ([good, [0, -3, 1, 0]], "'action'.* values run from -3 to 1"),
        ([good[:0], []], "empty"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            optimizer.optimize(arrays)
    np.testing.assert_equal(optimizer.state_dict(), before)
    optimizer.optimize([good, [0, 1, 1, 0]])
    assert optimizer.steps == 2


def test_a_negative_action_counts_from_the_end_as_in_numpy():
    w, action = lib.shared(np.float32([10, 20, 30]), "w"), T.ivector("action")
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([action], w[action].sum(), None, [w])
    assert optimizer.optimize([[-1, -2]])[0] == 50 and w.get_value().tolist() == [10, 19, 29]


def test_ppo_refuses_a_short_or_ragged_batch():
    optimizer = Regression().optimizer(kind=ao.PpoOptimizer, minibatch_size=8)
    [(x, y)] = batches(1)
    with pytest.raises(ValueError, match=r"7 rows.*minibatch_size \(8\)"):
        optimizer.optimize([x[:7], y[:7]])
    with pytest.raises(ValueError, match="'y'.* has 9 rows"):
        optimizer.optimize([x, y[:9]])


def test_a_parameter_that_changed_shape_is_named():
    w, optimizer = linear(size=3)
    w.set_value(np.zeros(1, "float32"))
    with pytest.raises(ValueError, match=r"w had shape \(3,\)"):
        optimizer.optimize([[1]])


@pytest.mark.graphless
def test_calls_in_the_manner_of_accel_rl_are_told_what_to_write():
    problem = Regression()
    loss = problem.inputs, problem.loss
    for call, message in [
        (lambda: ao.DqnOptimizer(0.1, "adam"), "only learning_rate by position.*'adam'.*keyword:.* update_method,"),
        (lambda: ao.PpoOptimizer(0.1, "adam", {}, 4, 64), "PpoOptimizer takes only.*epochs, minibatch_size"),
        (lambda: ao.A2cOptimizer(0.1, update_method_name="adam"), "Pass the name as update_method"),
        (lambda: ao.PpoOptimizer(0.1, n_update_chunks=3), r"strategy=ao.Async\(n_update_chunks"),
        (lambda: ao.PpoOptimizer(0.1, epoch=3), "PpoOptimizer: 'epoch'. Did you mean 'epochs'"),
        (lambda: ao.A2cOptimizer(0.1).initialize(*loss, None, problem, 1), "givens must be .* not 1.*lr_mult="),
        (lambda: ao.A2cOptimizer(0.1).initialize(*loss, None, problem, lib.shared(1.0)), "givens must be .*lr_mult="),
        (lambda: ao.A2cOptimizer(0.1).initialize(*loss, None, problem, batch_size=8), "initialize takes no batch_size"),
        (lambda: ao.A2cOptimizer(0.1).initialize(*loss, problem, None), "constraints must be"),
        (lambda: ao.A2cOptimizer(0.1).initialize(*loss, None, problem, problem.inputs), "givens must be .* holds x"),
        (lambda: ao.A2cOptimizer(0.1, update_method_args=0.9), "update_method_args must be a dict"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
