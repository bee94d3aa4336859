import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.backprop import recompute_grad, reversible_stack
from accel_opt.graph import T, conv2d, lib, softmax
from accel_opt.graph.library import module
from tests.backprop.checks import Dropout, assert_close, normal, value_and_gradients, values_of, weights

pytestmark = pytest.mark.device


def test_dropout_extra_inputs_unequal_halves_and_a_repeated_block(rng):
    x1, x2, side = inputs = [T.fmatrix(name) for name in ("x1", "x2", "side")]
    u, v = params = [weights(rng, 5, 3), weights(rng, 3, 5)]
    drop = Dropout()
    block = (lambda b, side: drop(T.tanh(b @ u)) * side, lambda a, side: drop(T.tanh((a * side) @ v) * T.sin(x2)))
    y1, y2 = reversible_stack([block] * 2, x1, x2, T.cos(side))
    loss = T.sin(y1).sum() + (y2**2).sum()

    def plain(a, b, side, u, v, masks):
        side, captured = jnp.cos(side), jnp.sin(b)
        for first, second in (masks[:2], masks[2:]):
            a = a + jnp.tanh(b @ u) * first * side
            b = b + jnp.tanh((a * side) @ v) * captured * second
        return jnp.sin(a).sum() + (b**2).sum()

    arrays = normal(rng, 16, 3), normal(rng, 16, 5), normal(rng, 16, 3)
    function = ao.compile_function(inputs, [loss, *lib.grad(loss, inputs + params), *drop.masks])
    results = function(*arrays)
    assert_close(results[:6], value_and_gradients(plain, *arrays, *values_of(params), masks=results[6:]))
    assert function(*arrays)[0] != results[0]


def test_convolution_and_attention_nested_and_with_one_output_unused(rng):
    x = T.ftensor4("x")
    filters, key = params = [lib.shared(normal(rng, 2, 2, 3, 3, scale=0.3)), weights(rng, 4, 4)]

    def convolve(x):
        return T.tanh(conv2d(x, filters, padding=1))

    def attend(x):
        rows = x.reshape((-1, 4))
        return (softmax(rows @ key @ rows.T, axis=-1) @ rows).reshape(x.shape)

    def inner_stack(x):
        return reversible_stack([(T.sin, recompute_grad(attend))], x, x)[1]

    y1, _ = recompute_grad(reversible_stack)([(convolve, inner_stack), (convolve, T.cos)], x, x)
    loss = T.sin(y1).sum()

    def plain(x, filters, key):
        a = x + jnp.tanh(jax.lax.conv(x, filters, (1, 1), "SAME"))
        rows = (a + jnp.sin(a)).reshape(-1, 4)
        b = x + a + (jax.nn.softmax(rows @ key @ rows.T) @ rows).reshape(x.shape)
        return jnp.sin(a + jnp.tanh(jax.lax.conv(b, filters, (1, 1), "SAME"))).sum()

    array = normal(rng, 1, 2, 4, 4, scale=0.3)
    results = ao.compile_function([x], [loss, *lib.grad(loss, [x, *params])])(array)
    assert_close(results, value_and_gradients(plain, array, *values_of(params)))


def test_a_branch_that_widens_to_float64():
    x = T.fvector("x")
    tenth = T.constant(0.1, dtype="float64")
    y1, y2 = reversible_stack([(lambda b: tenth * b, lambda a: tenth * a**2)], x, x)
    gradient = ao.compile_function([x], lib.grad((y1 + y2).sum(), x))([2])
    assert gradient == pytest.approx([1.1 + 1 + 0.2 * 1.1**2 * 2])


def test_an_undefined_gradient_is_refused_only_where_it_is_asked_for():
    x, w, drop = T.fvector("x"), lib.shared(np.float32(2)), Dropout()
    y1, y2 = reversible_stack([(lambda b: drop.stream.normal(b, dtype="float32"), lambda a: w * a)], x, x)
    value, gradient = ao.compile_function([x], [y1.sum(), lib.grad(y2.sum(), w)])([1, 2])
    assert gradient == pytest.approx(value)
    with pytest.raises(module("gradient").NullTypeGradError):
        lib.grad(y2.sum(), x)


def test_no_blocks_and_refusals():
    x = T.fmatrix("x")
    assert reversible_stack([], x, x) == (x, x)
    with pytest.raises(TypeError, match=r"blocks\[0\] must be a pair"):
        reversible_stack([T.sin, T.cos], x, x)
    with pytest.raises(TypeError, match="x2 must hold floats"):
        reversible_stack([(T.sin, T.cos)], x, T.imatrix())
    with pytest.raises(ValueError, match="g of block 0 has 0 axes"):
        reversible_stack([(T.sin, T.sum)], x, x)


def test_inputs_are_rebuilt_in_full_precision(rng):
    w, x = weights(rng, 3, 3), T.fmatrix()
    y1, y2 = reversible_stack([(lambda h: T.tanh(T.dot(h, w)),) * 2], x, x)
    optimizer = ao.A2cOptimizer(0.1, compute_dtype="bfloat16")
    optimizer.initialize([x], (y1 * y2).sum(), None, [w])
    pure = optimizer.learner()
    with jax.default_matmul_precision(None):
        lines = jax.jit(pure.step).lower(pure.init(), [normal(rng, 1, 3)]).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line and "bf16" not in line for line in products)
