"""Indices and assertions in compiled functions."""

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.backprop import recompute_grad
from accel_opt.graph import T, lib
from accel_opt.graph.library import IS_AESARA, module

ifelse = module("ifelse").ifelse


def in_a_held_graph(x, i):
    a, b = x.type(), i.type()
    return module("compile.builders").OpFromGraph([a, b], [a[b]])(x, i)


def vectorized(x, i):
    if IS_AESARA:
        pytest.skip("Aesara has no Blockwise")
    a, k = x.type(), T.lscalar()
    return module("graph.replace").vectorize_graph(T.set_subtensor(a[k], 1), {a: T.stack([x, x]), k: i})


USES = {
    "read": lambda x, i: x[i],
    "scalar": lambda x, i: x[i[1]],
    "set": lambda x, i: T.set_subtensor(x[i], 1),
    "add": lambda x, i: T.inc_subtensor(x[i[1]], 1),
    "second axis": lambda x, i: T.stack([x, x])[T.arange(2), i],
    "scan": lambda x, i: lib.scan(lambda k, x: x[k], i[::-1], non_sequences=x)[0],
    "held": in_a_held_graph,
    "recomputed": lambda x, i: recompute_grad(lambda x: x[i])(x),
    "vectorized": vectorized,
}


@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_raises(use):
    x, i = T.dvector("x"), T.lvector("i")
    function = ao.compile_function([x, i], USES[use](x, i))
    for good in (-4, 3):
        function(np.arange(4), [0, good])
    for bad in (-5, 4, 2**32 + 1):
        with pytest.raises(IndexError, match="length 4"):
            function(np.arange(4), [0, bad])


def test_narrow_and_unsigned_indices():
    x, small, unsigned = T.dvector(), T.bscalar(), T.scalar(dtype="uint8")
    function = ao.compile_function([x, small, unsigned], x[small] + x[unsigned])
    assert function(np.arange(200), -1, 199) == 398
    with pytest.raises(IndexError):
        function(np.arange(200), 0, 200)


def test_unravel_index_keeps_its_order():
    i = T.lvector()
    function = ao.compile_function([i], list(T.unravel_index(i, (2, 3), order="F")))
    np.testing.assert_array_equal(function([1, 4]), np.unravel_index([1, 4], (2, 3), order="F"))
    with pytest.raises(IndexError):
        function([1, 6])


def test_only_the_branch_that_is_taken_is_checked():
    x, i = T.dvector(), T.lscalar()
    positive = module("raise_op").CheckAndRaise(KeyError, "must be positive")(x.sum(), x.sum() > 0)
    function = ao.compile_function([x, i], ifelse(i < 2, x[i], positive))
    assert [function([-1, -2], 1), function([1, 2], 7)] == [-2, 3]
    with pytest.raises(KeyError, match="must be positive"):
        function([-1, -2], 7)
    with pytest.raises(IndexError):
        function([1, 2], -3)


def test_a_call_that_raises_updates_nothing():
    table, count, log, i = lib.shared(np.zeros(3)), lib.shared(0), lib.shared(np.zeros(0)), T.lvector()
    updates = {table: T.set_subtensor(table[i], 1), count: count + 1, log: T.concatenate([log, table[i]])}
    function = ao.compile_function([i], updates=updates)
    function([0])
    with pytest.raises(IndexError):
        function([1, 3])
    assert [variable.get_value().tolist() for variable in updates] == [[1, 0, 0], 1, [0]]
