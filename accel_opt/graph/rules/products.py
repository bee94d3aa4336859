"""Matrix products, in the forms that XLA runs quickly on CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu, views
from accel_opt.graph.kernels import flat_product, small_product
from accel_opt.graph.library import Node, Variable, op_name
from accel_opt.graph.lowering import Precision, Rule, is_known, library_rule, lowers

# A matrix of more elements than this does not stay in a core's own cache.
_LARGE_MATRIX = 1 << 17
# So many elements are transposed within the cache.
_CHEAP_COPY = 1 << 14

_barrier = jax.lax.optimization_barrier  # Without one, XLA would fold our transposes away again.


@lowers("Dot", "BatchedDot", "MatMul")
def _product(node: Node, precision: Precision) -> Rule:
    dtype, (left, right) = precision(node.outputs[0].type.dtype), node.inputs
    product: Any = {"BatchedDot": jax.vmap(jnp.dot), "MatMul": jnp.matmul}.get(type(node.op).__name__, jnp.dot)
    if left.ndim == right.ndim == 2 and type(node.op).__name__ != "BatchedDot":
        by_weights = functools.partial(_by_weights, rectified=_is_rectified(left))
        product = _weight_gradient if op_name(left) == "DimShuffle" else by_weights
        if _is_rectified(left):
            product = functools.partial(_skipping_zeros, product)
    return Rule(lambda *operands: product(*(x if x.dtype == dtype else x.astype(dtype) for x in operands)))


def _is_rectified(matrix: Variable) -> bool:
    """Whether it is a ReLU's output, or the gradient behind one."""
    name = op_name(matrix)
    if name in ("DimShuffle", "Reshape"):
        return _is_rectified(matrix.owner.inputs[0])
    if name == "Switch":
        condition, *branches = matrix.owner.inputs
        return (
            op_name(condition) in ("GT", "GE", "LT", "LE") and _has_zero(condition.owner.inputs) and _has_zero(branches)
        )
    return name in ("Maximum", "ScalarMaximum") and _has_zero(matrix.owner.inputs)


def _has_zero(variables: Sequence[Variable]) -> bool:
    return any(not np.any(getattr(variable, "data", 1)) for variable in variables)


def _skipping_zeros(otherwise: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return small_product.product(a, b, skip_zeros=True) if small_product.suits_skipping(a, b) else otherwise(a, b)


@lowers("DimShuffle")
def _shuffle(node: Node, _: Precision) -> Rule:
    axes = node.inputs[0].ndim, tuple(node.op.new_order)
    if axes == (4, (0, 3, 1, 2)) and cpu.in_use():
        return Rule(views.channels_first)
    return Rule(views.transposed if axes == (2, (1, 0)) else library_rule(node.op, node))


def _weight_gradient(a: Any, b: Any) -> Any:
    """a·b for a transposed a. A tall, narrow result, as for an output layer, is 5 times faster lying flat."""
    if cpu.in_use() and b.shape[1] <= 32 and a.shape[0] >= max(32, 3 * b.shape[1]):
        flat = views.transposed(b), views.transposed(a)
        if small_product.suits(*flat):
            return small_product.product(*flat).T
        return _barrier(jnp.dot(_barrier(b.T), a.T)).T
    if small_product.suits(a, b):
        return small_product.product(a, b)
    if len(a) * b.shape[1] > _LARGE_MATRIX and flat_product.suits(a, b, len(b)):
        return flat_product.weight_gradient(a, b)
    if cpu.in_use() and (a.size <= _CHEAP_COPY or a.shape[0] * b.shape[1] > _LARGE_MATRIX):
        a = _barrier(a)  # The kernels for a transposed operand lose more than this copy costs.
    return jnp.dot(a, b)


def _by_weights(a: Any, b: Any, *, rectified: bool) -> Any:
    """a·b. XLA repacks the right operand for each product, which for few rows takes as long as the product."""
    if small_product.suits(a, b):
        return small_product.product(a, b)
    if not cpu.in_use() or b.size <= _LARGE_MATRIX or is_known(b) or a.shape[1] != len(b):
        return jnp.dot(a, b)
    if flat_product.suits(a, b, len(a)):
        return flat_product.by_weights(a, b, skip_zeros=rectified)
    if views.origin_of(b).transposed and 2 * len(a) <= b.shape[1]:
        return _barrier(jnp.dot(b.T, _barrier(a.T))).T
    return jnp.dot(a, b)
