"""Which of the variables that a loss updates describe the data of all ranks."""

import numpy as np
import pytest

from accel_opt.graph import T, lib
from accel_opt.optim.running import running_statistics

UPDATES = {
    "mean": (True, lambda old, x: old + x.mean(axis=0)),
    "variance": (True, lambda old, x: old + x.var(axis=0)),
    "covariance": (True, lambda old, x: old + T.dot(x.T, x) / x.shape[0]),
    "largest": (True, lambda old, x: T.maximum(old, x.max())),
    "recurrent state": (False, lambda old, x: T.tanh(T.dot(x, old))),
    "normalized rows": (False, lambda old, x: x - x.mean(axis=0)),
    "sum of each row": (False, lambda old, x: old + x.sum(axis=1, keepdims=True)),
    "decay": (False, lambda old, x: old / 2),
}


@pytest.mark.filterwarnings("ignore:Setting default_update")
@pytest.mark.parametrize("name", UPDATES)
def test_a_statistic_sees_the_batch_only_through_a_reduction_over_its_rows(name):
    (expected, update), kept, x = UPDATES[name], lib.shared(np.zeros((2, 2))), T.dmatrix()
    kept.default_update = update(kept, x)
    assert running_statistics([x], [kept.sum()], [], {}, {}) == [kept.container] * expected
