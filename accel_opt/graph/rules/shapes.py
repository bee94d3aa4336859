"""Ops that read or make shapes. The libraries' rules insist on literal constants here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import IS_AESARA, Node, Variable
from accel_opt.graph.lowering import Precision, Rule, is_known, lowers
from accel_opt.graph.seals import Sealed

# A filled array up to this size stays a numpy constant, since it may be a shape or an index. A larger
# one is left to XLA, which fuses it away and would be slow to compile it as a literal.
_LARGEST_CONSTANT_FILL = 1024


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def _after_first(node: Node) -> range:
    return range(1, len(node.inputs))


def require_declared(variable: Variable, shape: Sequence[int], stretched: Sequence[int]) -> None:
    """PyTensor broadcasts only axes that are declared to have length 1, since its gradients sum over no others."""
    if IS_AESARA:
        return
    for axis, wanted in zip(reversed(range(len(shape))), reversed(stretched), strict=False):
        if shape[axis] == 1 != wanted and not variable.type.broadcastable[axis]:
            raise ValueError(f"axis {axis} has length 1 but is not declared broadcastable")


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
    def alloc(value: Any, *shape: Any) -> Any:
        require_declared(node.inputs[0], value.shape, _integers(shape))
        return _fill(value, shape)

    return Rule(alloc, static=_after_first(node), folds=False)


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
        if len(sizes) != len(node.outputs) or sizes.min() < 0 or sizes.sum() != x.shape[int(axis)]:
            raise ValueError(f"the sizes {sizes} do not divide axis {axis} into {len(node.outputs)} parts")
        return jnp.split(x, _integers(np.cumsum(sizes[:-1])), int(axis))

    return Rule(split, static=_after_first(node))


@lowers("Repeat")
def _repeat(node: Node, _: Precision) -> Rule:
    return Rule(lambda x, repeats: jnp.repeat(x, repeats, node.op.axis), static=[1])


def _as_pairs(values: np.ndarray, ndim: int) -> tuple[tuple[Any, ...], ...]:
    return tuple(map(tuple, np.broadcast_to(values, (ndim, 2)).tolist()))


@lowers("Pad")
def _pad(node: Node, _: Precision) -> Rule:
    """The third argument, if any, has the constants, the ends of the ramps, or the lengths of the statistics."""
    mode = node.op.pad_mode

    def pad(x: Any, widths: np.ndarray, values: Any = None) -> Any:
        padded = functools.partial(jnp.pad, pad_width=_as_pairs(widths, x.ndim), mode=mode)
        if values is None:
            return padded(x)
        if mode == "constant":
            return padded(x, constant_values=jnp.broadcast_to(values, (x.ndim, 2)))
        if is_known(values):
            pairs = _as_pairs(values, x.ndim)
            return padded(x, end_values=pairs) if mode == "linear_ramp" else padded(x, stat_length=pairs)
        # JAX takes only constants for the ends, but a ramp is linear in them.
        x, units = x.astype(float), np.eye(2 * x.ndim).reshape(-1, x.ndim, 2)
        ends = zip(jnp.broadcast_to(values, (x.ndim, 2)).ravel(), units, strict=True)
        return padded(x) + sum(
            end * padded(jnp.zeros_like(x), end_values=_as_pairs(unit, x.ndim)) for end, unit in ends
        )

    return Rule(pad, static=[1, 2] if node.op.has_stat_length else [1], folds=False)


@lowers("ScalarFromTensor", "TensorFromScalar", "ViewOp", "CpuContiguous", Sealed)
def _identity(node: Node, _: Precision) -> Rule:
    return Rule(lambda x: x)
