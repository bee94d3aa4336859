"""What a mask selects, reduced or written back, against the library's own evaluation."""

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import LoweringError, T, lib, log_softmax, softmax
from tests.reference import assert_same, library_function

pytestmark = pytest.mark.device


def test_reductions_and_their_gradients(rng):
    x, w, labels = T.dmatrix("x"), T.dmatrix("w"), T.lvector("labels")
    valid, positive = labels < 3, x[x > 0]
    rows, picked = x[valid], labels[valid]
    losses = [
        T.log(positive).mean() + positive.max() * positive.min() + (positive * x[x > 0]).var(),
        T.tanh(T.dot(rows, w))[:, 1].sum() + (rows.mean(axis=0) ** 2).sum() + rows.max(axis=1).sum(),
        log_softmax(T.dot(rows, w), axis=-1)[T.arange(picked.shape[0]), picked].mean(),
        x[valid.nonzero()[0], picked].std() + (x[:, w[:, 0] > 0] ** 2).sum() + (softmax(rows, axis=0) * rows).sum(),
        (T.set_subtensor(x[valid], rows**2) * T.inc_subtensor(x[x > 0], T.sqrt(positive))).sum(),
    ]
    outputs = [*losses, *(lib.grad(loss, x) for loss in losses), lib.grad(losses[2], w)]
    outputs += [positive.argmax(), rows.shape, positive.prod(), (positive < 1).all(), (rows > 9).any()]
    arrays = rng.normal(size=(5, 4)), rng.normal(size=(4, 3)), np.array([2, 99, 0, 1, 99])
    inputs = [x, w, labels]
    assert_same(ao.compile_function(inputs, outputs)(*arrays), library_function(inputs, outputs)(*arrays))


def test_the_log_of_a_masked_sum_of_exponentials_stays_finite():
    x = T.dvector()
    assert ao.compile_function([x], T.log(T.exp(x[x < 2000]).sum()))([1000, 1000, 3000]) == 1000 + np.log(2)


def test_an_optimizer_steps_on_the_rows_that_count():
    w, x = lib.shared(np.float32(1)), T.dvector()
    optimizer = ao.A2cOptimizer(1.0, update_method="sgd")
    optimizer.initialize([x], (w * (x[~T.isnan(x)] - 1e9)).mean(), None, [w])
    optimizer.optimize([1e9 + np.array([2, np.nan, 4])])
    assert w.get_value() == -2


def test_what_has_no_result_is_an_error():
    x, mask = T.dvector(), T.vector("mask", dtype="bool")
    greatest = ao.compile_function([x, mask], x[mask].max())
    with pytest.raises(ValueError, match="selects nothing"):
        greatest([1, 2], [False, False])
    with pytest.raises(ValueError, match="mask's shape"):
        greatest([1, 2], [True])
    with pytest.raises(LoweringError, match="'mask'"):
        ao.compile_function([x, mask], x[mask] + 1)
