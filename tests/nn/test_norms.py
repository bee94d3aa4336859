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


def test_batch_norm_trains_by_the_batch_and_then_acts_by_its_running_moments(rng, tmp_path):
    layer, x = nn.BatchNorm(3, rho=0.75), T.ftensor4()
    optimizer = ao.A2cOptimizer(0, update_method="sgd")
    optimizer.initialize([x], T.mean((y := layer(x, training=True)) ** 3), None, layer, outputs=y)
    mean, variance, axes = np.zeros((3, 1, 1)), np.ones((3, 1, 1)), (0, 2, 3)
    for values in rng.normal(5, 2, size=(3, 4, 3, 2, 2)).astype("float32"):
        np.testing.assert_allclose(optimizer.optimize([values])[2], jax.nn.standardize(values, axes), atol=1e-4)
        variance = 0.75 * variance + 0.25 * ((values - mean) ** 2).mean(axes)[:, None, None]
        mean = 0.75 * mean + 0.25 * values.mean(axes)[:, None, None]
    ao.save_parameters(tmp_path / "file", layer)
    ao.load_parameters(tmp_path / "file", loaded := nn.BatchNorm(3))
    act = ao.compile_function([x], loaded(x, training=False))
    for _ in range(2):
        np.testing.assert_allclose(act(values), (values - mean) / np.sqrt(variance), atol=1e-4)
    assert ao.Solver([x], loaded(x, training=False).sum(), "sgd", 0.1).parameters == loaded.get_params()


@pytest.mark.graphless
def test_pixels_are_standardized_as_floats_and_training_is_no_variable():
    x, values = T.matrix(dtype="uint8"), np.uint8([[1, 2, 9], [200, 0, 4]])
    found = ao.compile_function([x], [nn.LayerNorm(3)(x), nn.BatchNorm(3)(x, training=True)])(values)
    for each, axis in zip(found, (1, 0), strict=True):
        expected = (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)
        np.testing.assert_allclose(each, expected, atol=1e-4)
    with pytest.raises(TypeError, match="training must be True or False"):
        nn.BatchNorm(3)(x, training=T.bscalar())
