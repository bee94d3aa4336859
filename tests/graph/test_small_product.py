"""The native kernel for small products, and doing without it."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt import _native
from accel_opt.graph import T, compile_function, cpu, lib, views
from accel_opt.graph.kernels import small_product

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


def test_skipping_zeros_equals_numpy_and_hides_no_nan(rng):
    cases = list(itertools.product([(3, 5, 2), (17, 64, 64), (1030, 70, 130), (40, 129, 57)], *[(False, True)] * 2))
    operands = [[rng.integers(-9, 10, shape).astype(np.float32) for shape in (s[:2], s[1:])] for s, *_ in cases]
    for a, b in operands:
        np.maximum(a, 0, out=a)
        if len(a) > 20:
            a[1, -1], b[2, 0], b[-1, -1] = np.nan, np.inf, np.nan

    def multiply(stored):
        read = (lambda matrix: matrix), views.transposed
        return [
            small_product.product(read[first](a), read[second](b), skip_zeros=True)
            for (a, b), (_, first, second) in zip(stored, cases, strict=True)
        ]

    stored = [(a.T if c[1] else a, b.T if c[2] else b) for (a, b), c in zip(operands, cases, strict=True)]
    for found, (a, b) in zip(jax.jit(multiply)(stored), operands, strict=True):
        np.testing.assert_array_equal(found, np.einsum("ik,kj->ij", a, b))


@pytest.mark.parametrize("relu", [lambda x: T.switch(x > 0, x, 0), lambda x: T.maximum(x, 0), abs])
def test_only_a_relus_zeros_are_skipped(rng, monkeypatch, relu):
    skips, product = [], small_product.product
    monkeypatch.setattr(small_product, "skipping_pays", lambda: True)
    monkeypatch.setattr(small_product, "product", lambda a, b, **how: skips.append(bool(how)) or product(a, b, **how))
    x, w = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((128, 40), (40, 64)))
    found = compile_function([inputs := T.fmatrix()], T.dot(relu(inputs), lib.shared(w)))(x)
    np.testing.assert_array_equal(found, (abs(x) if relu is abs else np.maximum(x, 0)) @ w)
    assert skips == [relu is not abs]
