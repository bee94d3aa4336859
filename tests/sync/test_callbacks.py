"""Calls from compiled code back into Python."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt.graph.residency import wide_types
from accel_opt.sync.collectives import FAILED
from accel_opt.sync.collectives.callbacks import Callbacks

pytestmark = [pytest.mark.graphless, pytest.mark.device]


@pytest.fixture(params=[True, False], ids=["in place", "on copies"])
def callbacks(request):
    if request.param and jax.default_backend() != "cpu":
        pytest.skip("only a CPU's buffers are in host memory")
    return Callbacks(in_place=request.param)


def three_calls(callbacks, body, x):
    def call(carry, _):
        (y,), fault = callbacks(body, [jax.ShapeDtypeStruct(x.shape, x.dtype)], [carry[0]], carry[1])
        return (y, fault), None

    with callbacks.watching():
        return jax.block_until_ready(jax.jit(lambda x: jax.lax.scan(call, (x, jnp.int32(0)), length=3)[0])(x))


def double(outs, ins):
    outs[0][:] = 2 * ins[0]


def test_64_bit_values_cross_whole(callbacks):
    with wide_types():
        y, fault = three_calls(callbacks, double, np.array([1 + 2.0**-40, 3]))
    assert y.tolist() == [8 + 2.0**-37, 24] and fault == 0


def test_after_a_failure_nothing_more_is_called_and_the_cause_is_kept(callbacks):
    calls = []

    def fail(outs, ins):
        calls.append(1)
        raise OSError("the cause")

    y, fault = three_calls(callbacks, fail, np.ones(2, np.float32))
    assert np.isnan(y).all() and fault == FAILED and calls == [1]
    with pytest.raises(OSError, match="the cause"):
        callbacks.raise_failure()


def test_ctrl_c_comes_out_as_itself_and_the_handler_is_put_back(callbacks):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            three_calls(callbacks, lambda outs, ins: signal.raise_signal(signal.SIGINT), np.ones(2, np.float32))
            callbacks.raise_failure()
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
