"""Rewriting and differentiating come to an end, on any graph."""

import sys

import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib, rewrite
from accel_opt.graph.library import module


def test_powers_of_0_and_1_and_their_derivatives():
    x, ones = T.dvector(), np.ones(2)
    outputs = [x**0, abs(x) ** 1, 0 / x, x**2]
    for _ in range(3):
        outputs.append(lib.grad(outputs[-1].sum(), x))
    expected = [ones, [2, 3], 0 * ones, [4, 9], [-4, 6], 2 * ones, 0 * ones]
    np.testing.assert_array_equal(ao.compile_function([x], outputs)([-2, 3]), expected)


def test_long_products_and_sums():
    x = T.dscalar()
    square = double = x
    for _ in range(40):  # Each has 2**40 terms.
        square, double = square * square, double + double
    assert ao.compile_function([x], [square, double])(-1) == [1, -(2**40)]


def test_a_rewrite_that_never_settles_is_left_out():
    @module("graph.rewriting.basic").node_rewriter([T.arctan2])
    def again(graph, node):
        return [T.arctan2(*node.inputs)]

    canonical, x = module("compile.mode").optdb["canonicalize"], T.dscalar()
    canonical.register("again", again, "fast_run")
    rewrite._rewriter.cache_clear()
    try:
        results = ao.compile_function([x], [T.arctan2(x, x), T.log(T.sigmoid(x))])(-1000)
    finally:
        canonical.remove_tags("again", "fast_run")
        rewrite._rewriter.cache_clear()
    np.testing.assert_allclose(results, [-0.75 * np.pi, -1000])


def test_a_graph_deeper_than_the_stack_has_a_gradient():
    y = x = T.dscalar()
    for _ in range(150):
        y = -y
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(250)
    try:
        (slope,) = rewrite.gradients(y, [x])
        assert sys.getrecursionlimit() == 250
    finally:
        sys.setrecursionlimit(limit)
    assert ao.compile_function([x], slope)(3) == 1
