"""Threads that share an optimizer, or its variables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import lib
from tests.optim.problems import linear

pytestmark = pytest.mark.graphless
STEPS = 100


@pytest.mark.parametrize("options", [{}, {"shared_variables": "device"}, {"strategy": "async"}])
def test_every_step_counts_and_every_reader_sees_a_whole_one(options):
    w, optimizer = linear(size=200_000, **options)
    ends = ao.compile_function([], [w[0], w[-1]])
    readers = [ends, w.get_value, lambda: optimizer.state_dict()["params/0:w"]]

    def train():
        for _ in range(STEPS):
            optimizer.optimize([[-1]])

    with optimizer, ThreadPoolExecutor(5) as pool:
        pool.submit(optimizer.optimize, [[-1]]).result()
        spreads = [pool.submit(lambda read=read: [np.ptp(read()) for _ in range(STEPS)]) for read in readers]
        for trained in [pool.submit(train) for _ in range(2)]:
            trained.result()
        assert not np.any([spread.result() for spread in spreads])
    assert optimizer.steps == 2 * STEPS + 1 and (w.get_value() == optimizer.steps).all()


def test_functions_that_take_the_same_variables_in_another_order_lose_no_update():
    a, b = lib.shared(0), lib.shared(0)
    functions = [ao.compile_function([], updates={x: x + 1 for x in xs}) for xs in ([a], [b], [a, b], [b, a])]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda function: [function() for _ in range(STEPS)], functions))
    assert a.get_value() == b.get_value() == 3 * STEPS
