"""PyTensor's loops over scalars, as elementwise ops."""

import pytest

from accel_opt.graph import T, compile_function, lib
from accel_opt.graph.library import module


@pytest.mark.skipif(lib.__name__ == "aesara", reason="it has no ScalarLoop")
def test_a_loop_with_one_result_doubles_three_times():
    state, x = module("scalar.basic").float32(), T.fvector()
    doubling = module("tensor.elemwise").Elemwise(module("scalar.loop").ScalarLoop([state], [state + state]))
    assert compile_function([x], doubling(3, x))([1, 2]).tolist() == [8, 16]
