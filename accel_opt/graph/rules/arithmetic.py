"""Elementwise ops, reductions and sorting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu, pixels, relu, views
from accel_opt.graph.library import Node, module
from accel_opt.graph.lowering import Lowered, Precision, Rule, library_rule, lowers
from accel_opt.graph.rules import special
from accel_opt.graph.rules.shapes import require_declared
from accel_opt.graph.walk import inner_graph

_LARGE_SUM = 1 << 15


def _chain(binary: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(binary, operands)


def _floor_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """By 0, as in numpy, a float gives an infinity and an integer gives 0."""
    return jnp.where(b == 0, a / b if a.dtype.kind == "f" else 0, jnp.floor_divide(a, b))


_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "Add": _chain(jnp.add),
    "Mul": _chain(jnp.multiply),
    "IntDiv": _floor_divide,
    "FloorDivide": _floor_divide,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Reciprocal": lambda x: 1 / x,
    "RoundHalfAwayFromZero": jax.lax.round,
    "Real": jnp.real,
    "Complex": lambda real, imaginary: real + 1j * imaginary,
    "ScalarSoftsign": jax.nn.soft_sign,
    **special.FUNCTIONS,
}


def _sum(x: Any, axis: Any) -> Any:
    """The gradient of a convolution's bias is a product on CPU: XLA's sum would go over memory once per channel."""
    if (
        axis == (0, 2, 3)
        and views.has_channels_last(x)
        and (sums := relu.channel_sums.get(views.channels_last(x))) is not None
    ):
        return sums
    if cpu.in_use() and x.ndim == 4 and axis == (0, 2, 3) and x.size >= _LARGE_SUM and x.dtype.kind == "f":
        rows = views.channels_last(x).reshape(-1, x.shape[1])
        return jnp.ones(len(rows), x.dtype) @ rows
    return jnp.sum(x, axis)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _sum,
    "Mul": jnp.prod,
    "Maximum": jnp.max,
    "Minimum": jnp.min,
    "ScalarMaximum": jnp.max,
    "ScalarMinimum": jnp.min,
    "AND": jnp.all,
    "OR": jnp.any,
    "Mean": jnp.mean,
    "MulWithoutZeros": lambda x, axis: jnp.prod(jnp.where(x == 0, 1, x), axis) * jnp.any(x != 0, axis),
}


@lowers("Elemwise")
def _elemwise(node: Node, precision: Precision) -> Rule:
    function, name = _scalar_function(node.op.scalar_op, node, precision), type(node.op.scalar_op).__name__

    def sole_result(operands: Sequence[Any]) -> Any:
        (result,) = jax.tree.leaves(function(*operands))  # An op with a graph inside gives a list, also of one.
        return pixels.follow(name, operands, result)

    def checked(*operands: Any) -> Any:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        for operand, variable in zip(operands, node.inputs, strict=True):
            require_declared(variable, operand.shape, shape)
        if len(node.outputs) > 1:
            return function(*operands)
        if not any(map(views.has_channels_last, operands)):
            return sole_result(operands)
        stored = [views.channels_last(operand) for operand in operands]
        return views.channels_first(relu.follow(name, stored, sole_result(stored)))

    return Rule(checked)


@lowers("ScalarOp")
def _scalar(node: Node, precision: Precision) -> Rule:
    return Rule(_scalar_function(node.op, node, precision))


def _scalar_function(op: Any, node: Node, precision: Precision) -> Callable[..., Any]:
    name = type(op).__name__
    result = precision(node.outputs[0].type.dtype)
    if name == "Cast":
        return lambda x: x.astype(result)
    if name == "Second":
        return lambda model, x: jnp.broadcast_to(x.astype(result), np.broadcast_shapes(model.shape, x.shape))
    if name == "Switch":
        return lambda condition, a, b: jnp.where(condition, a.astype(result), b.astype(result))
    if name == "InRange":
        above, below = (jnp.greater if op.openlow else jnp.greater_equal), (jnp.less if op.openhi else jnp.less_equal)
        return lambda x, low, high: above(x, low) & below(x, high)
    if hasattr(op, "is_while"):
        return special.scalar_loop(op, precision)
    if isinstance(op, module("scalar.basic").Composite):
        body = Lowered(*inner_graph(op), precision)
        return lambda *operands: body(*map(jnp.asarray, operands)).results
    try:
        function = _SCALAR_OPS.get(name) or library_rule(op, node)
    except (NotImplementedError, AttributeError, TypeError):  # The last two are Aesara's way to say so.
        function = None
    if function is None or name in special.PARTIAL_IN_JAX:
        if len(node.outputs) > 1:
            raise NotImplementedError(name)
        return special.on_host(op, node, result)
    # The libraries promote as numpy does, JAX does not: it takes int64 * float32 for float32.
    common = precision(np.result_type(result, *(variable.type.dtype for variable in node.inputs)))
    return lambda *operands: function(*(operand.astype(common) for operand in operands))


@lowers("CAReduce")
def _reduce(node: Node, precision: Precision) -> Rule:
    op = node.op
    name = type(op.scalar_op).__name__
    result = node.outputs[0].type.dtype
    if name not in _REDUCTIONS or (name in ("AND", "OR") and result != "bool"):
        return Rule(library_rule(op, node))
    accumulator = precision(getattr(op, "acc_dtype", None) or result)
    return Rule(lambda x: _REDUCTIONS[name](x.astype(accumulator), axis=op.axis))


def _argmax(x: Any, axes: Any) -> Any:
    axes = sorted(range(x.ndim) if axes is None else axes)
    kept = x.ndim - len(axes)
    x = jnp.moveaxis(x, axes, range(kept, x.ndim))
    return jnp.argmax(x.reshape(*x.shape[:kept], int(np.prod(x.shape[kept:]))), axis=-1)


@lowers("Argmax")
def _lower_argmax(node: Node, _: Precision) -> Rule:
    return Rule(lambda x: _argmax(x, node.op.axis))


@lowers("MaxAndArgmax")
def _max_and_argmax(node: Node, _: Precision) -> Rule:
    axes = tuple(node.op.axis)
    return Rule(lambda x: [jnp.max(x, axis=axes), _argmax(x, axes)])


@lowers("TopKOp")
def _top_k(node: Node, _: Precision) -> Rule:
    """A negative k asks for the least. Aesara leaves their order open."""
    op = node.op

    def pick(x: jax.Array, k: np.ndarray) -> list[jax.Array]:
        if not 0 < abs(k) <= x.shape[op.axis]:
            raise ValueError(f"k is {k}, for an axis of length {x.shape[op.axis]}")
        order = jax.lax.slice_in_dim(jnp.argsort(x, op.axis, descending=bool(k > 0)), 0, abs(int(k)), axis=op.axis)
        values = [jnp.take_along_axis(x, order, op.axis)] if op.return_values else []
        return [*values, order] if op.return_indices else values

    return Rule(pick, static=[1])


@lowers("SearchsortedOp")
def _search(node: Node, _: Precision) -> Rule:
    def search(x: jax.Array, values: jax.Array, sorter: jax.Array | None = None) -> jax.Array:
        common = np.result_type(x.dtype, values.dtype)
        return jnp.searchsorted(x.astype(common), values.astype(common), node.op.side, sorter)

    return Rule(search)


@lowers("SortOp", "ArgSortOp")
def _sort(node: Node, _: Precision) -> Rule:
    function = jnp.sort if type(node.op).__name__ == "SortOp" else jnp.argsort
    if len(node.inputs) == 1:
        return Rule(lambda x: function(x, axis=node.op.axis))
    return Rule(lambda x, axis: function(x, axis=int(axis)), static=[1])
