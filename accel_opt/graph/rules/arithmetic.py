"""Elementwise ops, reductions and sorting."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.graph.library import IS_AESARA, Node, module
from accel_opt.graph.lowering import Lowered, Precision, Rule, library_rule, lowers
from accel_opt.graph.walk import inner_graph

_LARGE_SUM = 1 << 15


def _chain(binary: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(binary, operands)


_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "Add": _chain(jnp.add),
    "Mul": _chain(jnp.multiply),
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Reciprocal": lambda x: 1 / x,
    "RoundHalfAwayFromZero": jax.lax.round,
    "Gamma": jax.scipy.special.gamma,
    "GammaLn": jax.scipy.special.gammaln,
    "TriGamma": functools.partial(jax.scipy.special.polygamma, 1),
    "XlogX": lambda x: jax.scipy.special.xlogy(x, x),
    "XlogY0": jax.scipy.special.xlogy,
}


def _sum(x: Any, axis: Any) -> Any:
    """The gradient of a convolution's bias is a product on CPU: XLA's sum would go over memory once per channel."""
    if cpu.in_use() and x.ndim == 4 and axis == (0, 2, 3) and x.size >= _LARGE_SUM and x.dtype.kind == "f":
        pixels = x.transpose(0, 2, 3, 1).reshape(-1, x.shape[1])
        return jnp.ones(len(pixels), x.dtype) @ pixels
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
    function = _scalar_function(node.op.scalar_op, node, precision)
    if IS_AESARA:  # It broadcasts any axis of length 1; PyTensor only those declared so.
        return Rule(function)

    def checked(*operands: Any) -> Any:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        for operand, variable in zip(operands, node.inputs, strict=True):
            for axis, declared in enumerate(variable.type.broadcastable):
                if operand.shape[axis] != shape[axis] and not declared:
                    raise ValueError(f"axis {axis} has length 1 but is not declared broadcastable")
        return function(*operands)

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
    if name == "Composite":
        body = Lowered(*inner_graph(op), precision)
        return lambda *operands: body(*operands).results
    if name in _SCALAR_OPS:
        function = _SCALAR_OPS[name]
    elif isinstance(op, module("scalar.basic").ScalarOp):
        try:
            function = library_rule(op, node)
        except (AttributeError, TypeError) as error:  # How Aesara fails on an op without a numpy twin.
            raise NotImplementedError(name) from error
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


@lowers("SortOp", "ArgSortOp")
def _sort(node: Node, _: Precision) -> Rule:
    function = jnp.sort if type(node.op).__name__ == "SortOp" else jnp.argsort
    if len(node.inputs) == 1:
        return Rule(lambda x: function(x, axis=node.op.axis))
    return Rule(lambda x, axis: function(x, axis=int(axis)), static=[1])
