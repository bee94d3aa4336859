import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T, lib


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), 1), ((2, 4, 3), 2), ((2, 3, 4, 5), 1)])
def test_layer_norm_and_its_gradient(shape, axis, rng):
    layer, x = nn.LayerNorm(3, epsilon=0.1), T.TensorType("float32", shape=(None,) * len(shape))()
    scale, shift, values = (rng.normal(size=size).astype("float32") for size in (3, 3, shape))
    layer.scale.set_value(scale)
    layer.shift.set_value(shift)

    def expected(x):
        y = jax.nn.standardize(x, axis, epsilon=0.1).swapaxes(axis, -1) * scale + shift
        return y.swapaxes(axis, -1)

    y = layer(x)
    found, gradient = ao.compile_function([x], [y, lib.grad(T.sum(y**3), x)])(values)
    assert y.dtype == "float32"
    np.testing.assert_allclose(found, expected(values), atol=1e-5)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(lambda x: (expected(x) ** 3).sum()))(values), atol=1e-3)
