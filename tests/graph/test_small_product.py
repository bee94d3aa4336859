"""The native kernel for small products, and doing without it."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt import _native
from accel_opt.graph import T, compile_function, cpu, lib, small_product, views

pytestmark = [pytest.mark.graphless, pytest.mark.core, pytest.mark.skipif(not cpu.in_use(), reason="it is for CPUs")]


@pytest.fixture(autouse=True)
def built():
    assert small_product.is_built()


def test_it_equals_numpy_for_any_shape_and_wherever_the_operands_lie(rng):
    """Small whole numbers make every sum exact. NaN lies around the operands, and would show a read beyond them."""
    shapes = [(2, 2, 2), (8, 64, 64), (11, 5, 129), *rng.integers(2, 80, (12, 3)).tolist()]
    cases = list(itertools.product(shapes, (False, True), (False, True)))
    operands = [[rng.integers(-9, 10, shape) for shape in (sizes[:2], sizes[1:])] for sizes, *_ in cases]

    def stored(matrix, is_transposed):
        return np.pad((matrix.T if is_transposed else matrix).ravel().astype(np.float32), 3, constant_values=np.nan)

    def read(vector, shape, is_transposed):
        matrix = views.part_of(vector, slice(3, len(vector) - 3), shape[::-1] if is_transposed else shape)
        return views.transposed(matrix) if is_transposed else matrix

    def multiply(vectors):
        return [
            small_product.product(*map(read, pair, (sizes[:2], sizes[1:]), flips))
            for pair, (sizes, *flips) in zip(vectors, cases, strict=True)
        ]

    vectors = [list(map(stored, pair, flips)) for pair, (_, *flips) in zip(operands, cases, strict=True)]
    for found, (a, b) in zip(jax.jit(multiply)(vectors), operands, strict=True):
        np.testing.assert_array_equal(found, a @ b)


def test_a_rows_bits_do_not_depend_on_the_other_rows(rng):
    a, b = rng.standard_normal((23, 50), np.float32), rng.standard_normal((50, 20), np.float32)
    product = jax.jit(small_product.product)
    np.testing.assert_array_equal(product(a, b)[7:10], product(a[7:10], b))


def test_it_can_be_mapped_and_differentiated(rng):
    a, b = rng.standard_normal((3, 4, 5), np.float32), rng.standard_normal((5, 6), np.float32)

    def results(product):
        def loss(a, b):
            return jnp.sin(product(a, b)).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None)))(a, b)

    for found, expected in zip(*(jax.tree.leaves(results(f)) for f in (small_product.product, jnp.dot)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_layer_and_its_gradients_are_the_same_without_it(rng, monkeypatch, has_kernel):
    calls, product = [], small_product.product
    monkeypatch.setattr(small_product, "is_built", lambda: has_kernel)
    monkeypatch.setattr(small_product, "product", lambda a, b: calls.append(1) or product(a, b))
    x, w, g = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((9, 40), (40, 3), (9, 3)))
    inputs, weights = T.fmatrix(), lib.shared(w)
    output = T.dot(inputs, weights)
    found = compile_function([inputs], [output, *lib.grad((output * g).sum(), [inputs, weights])])(x)
    for each, expected in zip(found, [x @ w, g @ w.T, x.T @ g], strict=True):
        np.testing.assert_array_equal(each, expected)
    assert len(calls) == 3 * has_kernel


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_there_is_no_library(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert _native.load.__wrapped__(Path(small_product.__file__).with_suffix(".cpp"), "small_product") is None
