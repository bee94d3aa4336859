"""Ops that read or make shapes. The libraries' rules insist on literal constants here."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import Node
from accel_opt.graph.lowering import Precision, Rule, is_known, library_rule, lowers
from accel_opt.graph.widths import Sealed

# A filled array up to this size stays a numpy constant, since it may be a shape or an index. A larger
# one is left to XLA, which fuses it away and would be slow to compile it as a literal.
_LARGEST_CONSTANT_FILL = 1024


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def _after_first(node: Node) -> range:
    return range(1, len(node.inputs))


@lowers("Shape")
def _shape(node: Node, _: Precision) -> Rule:
    return Rule(lambda x: np.array(x.shape, np.int64))


@lowers("Shape_i")
def _length(node: Node, _: Precision) -> Rule:
    return Rule(lambda x: np.int64(x.shape[node.op.i]))


@lowers("Reshape")
def _reshape(node: Node, _: Precision) -> Rule:
    return Rule(lambda x, shape: jnp.reshape(x, _integers(shape)), static=[1])


@lowers("SpecifyShape")
def _specify_shape(node: Node, _: Precision) -> Rule:
    def check(x: Any, *shape: Any) -> Any:
        for axis, length in enumerate(shape):
            if length is not None and is_known(length) and length != x.shape[axis]:
                raise ValueError(f"axis {axis} must have length {length}")
        return x

    return Rule(check)


def _fill(value: Any, shape: Any) -> Any:
    shape = _integers(shape)
    small = is_known(value) and math.prod(shape) <= _LARGEST_CONSTANT_FILL
    return np.broadcast_to(value, shape) if small else jnp.broadcast_to(value, shape)


@lowers("Alloc", "BroadcastTo")
def _alloc(node: Node, _: Precision) -> Rule:
    return Rule(lambda value, *shape: _fill(value, shape), static=_after_first(node), folds=False)


@lowers("AllocEmpty")
def _alloc_empty(node: Node, precision: Precision) -> Rule:
    zero = np.zeros((), precision(node.op.dtype))
    return Rule(lambda *shape: _fill(zero, shape), static=range(len(node.inputs)), folds=False)


@lowers("ARange", "Eye", "Tri", "Nonzero", "Unique", "Bartlett")
def _sized_by_values(node: Node, _: Precision) -> Rule:
    """Every argument of these decides the result's shape, so numpy computes them while tracing."""

    def unknown(*_: Any) -> None:
        raise ValueError("its arguments must follow from shapes and constants")

    return Rule(unknown, static=range(len(node.inputs)))


@lowers("MakeVector")
def _make_vector(node: Node, precision: Precision) -> Rule:
    return Rule(lambda *items: jnp.array(items, precision(node.op.dtype)))


@lowers("Join")
def _join(node: Node, precision: Precision) -> Rule:
    dtype = precision(node.outputs[0].type.dtype)
    if hasattr(node.op, "axis"):
        return Rule(lambda *parts: jnp.concatenate(parts, node.op.axis, dtype))
    return Rule(lambda axis, *parts: jnp.concatenate(parts, int(axis), dtype), static=[0])


@lowers("Split")
def _split(node: Node, _: Precision) -> Rule:
    def split(x: Any, *rest: Any) -> Any:
        axis, sizes = rest if len(rest) == 2 else (node.op.axis, *rest)
        if sizes.sum() != x.shape[int(axis)]:
            raise ValueError(f"the sizes {sizes} do not add up to the length of axis {axis}")
        return jnp.split(x, _integers(np.cumsum(sizes[:-1])), int(axis))

    return Rule(split, static=_after_first(node))


@lowers("Repeat")
def _repeat(node: Node, _: Precision) -> Rule:
    return Rule(library_rule(node.op, node), static=[1])


@lowers("ScalarFromTensor", "TensorFromScalar", "ViewOp", Sealed)
def _identity(node: Node, _: Precision) -> Rule:
    return Rule(lambda x: x)
