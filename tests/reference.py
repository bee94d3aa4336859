"""The graph library's own evaluation, in pure Python and with no rewrites, as an oracle."""

import numpy as np

from accel_opt.graph import T, compile_function, lib

PLAIN = lib.compile.mode.Mode(linker="py", optimizer=None)


def library_function(inputs, outputs=None, **options):
    """An op that holds a graph compiles it on the first call, by default with Numba, which takes many seconds."""
    with lib.config.change_flags(cxx="", mode="FAST_COMPILE"):
        function = lib.function(inputs, outputs, mode=PLAIN, on_unused_input="ignore", **options)

    def call(*arrays):
        with lib.config.change_flags(cxx="", mode="FAST_COMPILE"):
            return function(*arrays)

    return call


def assert_same(actual, expected, rtol=1e-6, atol=1e-9):
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def evaluate(build, *arrays):
    """Compile the outputs that ``build`` makes of a variable for each array, and run them."""
    inputs = [T.TensorType(array.dtype.name, shape=(None,) * array.ndim)() for array in arrays]
    return compile_function(inputs, list(build(*inputs)))(*arrays)
