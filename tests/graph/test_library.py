"""The graph library's own ways stay as they are beside ours."""

import jax
import numpy as np

from accel_opt.graph import T, lib


def test_its_own_jax_mode_has_64_bits_and_the_process_keeps_32():
    x = T.dvector()
    tiny = lib.function([x], x + np.array([1e-10, 1 + 1e-10]), mode="JAX")
    np.testing.assert_array_equal(np.asarray(tiny([1, 0])), [1 + 1e-10] * 2)
    assert jax.numpy.ones(1).dtype == np.float32
