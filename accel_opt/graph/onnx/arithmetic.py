"""Elementwise ops, reductions, sorting and products."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from accel_opt.graph.library import Node
from accel_opt.graph.onnx.builder import Builder, Value
from accel_opt.graph.onnx.translation import as_function, require_known, rule_for, writes
from accel_opt.graph.walk import inner_graph

#: The ops that ONNX has too. Those of two operands are chained over more.
_SAME = {
    **{name: name for name in ("Add", "Sub", "Mul", "Pow", "Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Exp", "Log")},
    **{name: name for name in ("Floor", "Ceil", "Sigmoid", "Softplus", "Erf", "Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{f"Arc{name}": f"A{name.lower()}" for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{"LT": "Less", "GT": "Greater", "LE": "LessOrEqual", "GE": "GreaterOrEqual", "EQ": "Equal"},
    **{"Maximum": "Max", "ScalarMaximum": "Max", "Minimum": "Min", "ScalarMinimum": "Min", "Sgn": "Sign"},
    **{"TrueDiv": "Div", "TrueDivide": "Div", "RoundHalfToEven": "Round", "ScalarSoftsign": "Softsign"},
    **{"Tanh": "Tanh", "IsNan": "IsNaN", "IsInf": "IsInf"},
}
_LOGICAL = {"AND": "And", "OR": "Or", "XOR": "Xor", "Invert": "Not"}
# onnxruntime has these for float32 alone.
_NARROW = {
    "Softplus",
    "Softsign",
    "Erf",
    "Cos",
    "Tan",
    "Sinh",
    "Cosh",
    "Asin",
    "Acos",
    "Atan",
    "Asinh",
    "Acosh",
    "Atanh",
}
_REDUCTIONS = {
    **{"Add": "ReduceSum", "Mul": "ReduceProd", "Mean": "ReduceMean", "AND": "ReduceMin", "OR": "ReduceMax"},
    **{"Maximum": "ReduceMax", "ScalarMaximum": "ReduceMax", "Minimum": "ReduceMin", "ScalarMinimum": "ReduceMin"},
}


def computed_as(*dtypes: DTypeLike) -> np.dtype:
    """The dtype to compute in. Runtimes have few ops for booleans and narrow numbers."""
    common = np.result_type(*dtypes)
    return np.dtype(np.int64) if common.kind in "biu" else np.promote_types(common, np.float32)


class _Formulas:
    """The scalar ops that ONNX lacks, by the libraries' names, for operands of one dtype."""

    def __init__(self, builder: Builder, dtype: np.dtype) -> None:
        self._builder, self._dtype = builder, dtype

    def op(self, name: str, *operands: Value | float) -> Value:
        builder = self._builder
        values = [x if isinstance(x, Value) else builder.constant(x, self._dtype) for x in operands]
        if name in _NARROW:
            return builder.cast(builder(name, builder.cast(values[0], np.float32)), self._dtype)
        if len(values) > 2 and name != "Where":
            return functools.reduce(functools.partial(builder, name), values)
        return builder(name, *values)

    def _floor_divide(self, a: Value, b: Value) -> Value:
        if self._dtype.kind == "f":
            return self.op("Floor", self.op("Div", self.op("Add", self._multiple(a, b), self.op("Mul", b, 0.5)), b))
        return self.op("Div", self._multiple(a, b), b)

    def _multiple(self, a: Value, b: Value) -> Value:
        return self.op("Sub", a, self._mod(a, b))

    def _mod(self, a: Value, b: Value) -> Value:
        """It has the sign of ``b``. For floats, ONNX's has that of ``a``."""
        if self._dtype.kind != "f":
            return self.op("Mod", a, b)
        rest = self._builder("Mod", a, b, fmod=1)
        return self.op(
            "Where", self.op("Less", self.op("Mul", rest, self.op("Sign", b)), 0), self.op("Add", rest, b), rest
        )

    def _arctan2(self, y: Value, x: Value) -> Value:
        op = self.op
        angle = op("Atan", op("Where", op("Equal", y, 0), y, op("Div", y, x)))
        turn = op("Where", op("Less", y, 0), -math.pi, math.pi)
        return op("Where", op("Less", x, 0), op("Add", angle, turn), angle)

    def __getitem__(self, name: str) -> Callable[..., Value]:
        op = self.op
        if name in _SAME:
            return functools.partial(op, _SAME[name])
        formulas: dict[str, Callable[..., Value]] = {
            "NEQ": lambda a, b: op("Not", op("Equal", a, b)),
            "Clip": lambda x, low, high: op("Min", op("Max", x, low), high),
            "Sqr": lambda x: op("Mul", x, x),
            "Log1p": lambda x: op("Log", op("Add", x, 1)),
            "Expm1": lambda x: op("Sub", op("Exp", x), 1),
            "Log1mexp": lambda x: op("Log", op("Sub", 1, op("Exp", x))),
            "Log2": lambda x: op("Div", op("Log", x), math.log(2)),
            "Log10": lambda x: op("Div", op("Log", x), math.log(10)),
            "Exp2": lambda x: op("Pow", 2, x),
            "Erfc": lambda x: op("Sub", 1, op("Erf", x)),
            "Deg2Rad": lambda x: op("Mul", x, math.pi / 180),
            "Rad2Deg": lambda x: op("Mul", x, 180 / math.pi),
            "Trunc": lambda x: op("Mul", op("Sign", x), op("Floor", op("Abs", x))),
            "RoundHalfAwayFromZero": lambda x: op("Mul", op("Sign", x), op("Floor", op("Add", op("Abs", x), 0.5))),
            "IntDiv": self._floor_divide,
            "FloorDivide": self._floor_divide,
            "Mod": self._mod,
            "ArcTan2": self._arctan2,
        }
        if name not in formulas:
            raise NotImplementedError
        return formulas[name]


@writes("Elemwise", "ScalarOp")
def _elemwise(builder: Builder, node: Node, *operands: Value) -> Value | list[Value]:
    op, result = getattr(node.op, "scalar_op", node.op), node.outputs[0].type.dtype
    name = type(op).__name__
    if not type(op).__module__.startswith(("aesara.", "pytensor.")):
        raise NotImplementedError
    if name in ("Cast", "Identity", "Real"):
        return operands[0]
    if name == "Composite":  # The rewrites make one of x ** 3. Its scalar ops could not compute known arrays.
        return as_function(builder, *inner_graph(op))(*(dataclasses.replace(x, known=None) for x in operands))
    if name == "Second":
        return builder.broadcast(operands[1], builder.lengths(operands[0]))
    if name == "Switch":
        branches = (builder.cast(x, computed_as(result)) for x in operands[1:])
        return builder("Where", builder.cast(operands[0], bool), *branches)
    if name in _LOGICAL:
        if result != "bool":
            raise NotImplementedError("for integers, but only for booleans")
        return _Formulas(builder, np.dtype(bool)).op(_LOGICAL[name], *operands)
    floats = [np.float32] if name in ("IsNan", "IsInf") else []
    dtype = computed_as(result, *(x.dtype for x in operands), *floats)
    if dtype.kind != "f" and name in ("Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero"):
        return operands[0]
    return _Formulas(builder, dtype)[name](*(builder.cast(x, dtype) for x in operands))


def _axes(axes: Iterable[int] | int | None, x: Value) -> list[int]:
    return sorted(int(axis) % x.ndim for axis in np.atleast_1d(range(x.ndim) if axes is None else axes))  # type: ignore[arg-type]


def _reduce(builder: Builder, op: str, x: Value, axes: list[int]) -> Value:
    if not axes:
        return x
    if op == "ReduceSum":
        return builder(op, x, builder.integers(axes), keepdims=0)
    return builder(op, x, axes=axes, keepdims=0)


@writes("CAReduce")
def _reduction(builder: Builder, node: Node, x: Value) -> Value:
    name, result = type(node.op.scalar_op).__name__, node.outputs[0].type.dtype
    if name not in _REDUCTIONS or (name in _LOGICAL and result != "bool"):
        raise NotImplementedError
    axes = _axes(node.op.axis, x)
    if name == "Mul" and x.items and axes:  # The size of an array.
        return _Formulas(builder, x.dtype).op("Mul", *x.items, 1)
    return _reduce(builder, _REDUCTIONS[name], builder.cast(builder.cast(x, result), computed_as(result)), axes)


@writes("Argmax", "MaxAndArgmax")
def _argmax(builder: Builder, node: Node, x: Value) -> list[Value]:
    axes = _axes(node.op.axis, x)
    x = builder.cast(x, np.float64 if x.dtype.kind in "iu" and x.dtype.itemsize > 2 else computed_as(x.dtype, "f4"))
    greatest = [_reduce(builder, "ReduceMax", x, axes)] if len(node.outputs) == 2 else []
    if len(axes) != 1:
        kept, lengths = [axis for axis in range(x.ndim) if axis not in axes], builder.lengths(x)
        x = builder.reshape(
            builder.transpose(x, kept + axes), [*(lengths[axis] for axis in kept), builder.integers(-1)]
        )
        axes = [len(kept)]
    return [*greatest, builder("ArgMax", x, axis=axes[0], keepdims=0)]


@writes("Softmax", "LogSoftmax")
def _softmax(builder: Builder, node: Node, x: Value) -> Value:
    op, axes, x = type(node.op).__name__, _axes(node.op.axis, x), builder.cast(x, computed_as(node.outputs[0].dtype))
    if len(axes) == 1:
        return builder(op, x, axis=axes[0])
    shifted = builder("Sub", x, builder("ReduceMax", x, axes=axes))
    logs = builder("Sub", shifted, builder("ReduceLogSumExp", shifted, axes=axes))
    return logs if op == "LogSoftmax" else builder("Exp", logs)


@writes("CumOp")
def _cumulative(builder: Builder, node: Node, x: Value) -> Value:
    if node.op.mode != "add":
        raise NotImplementedError("for products, but only for sums")
    x = builder.reshape(x, [builder.integers(-1)]) if node.op.axis is None else x
    return builder("CumSum", builder.cast(x, computed_as(x.dtype)), builder.integers(node.op.axis or 0))


@writes("SortOp", "ArgSortOp")
def _sort(builder: Builder, node: Node, x: Value, given_axis: Value | None = None) -> Value:
    axis = node.op.axis if given_axis is None else int(require_known(given_axis, "its axis"))
    count = builder.vector([builder.lengths(x)[axis]])
    results = builder.several("TopK", 2, builder.cast(x, computed_as(x.dtype)), count, axis=axis, largest=0)
    return results[type(node.op).__name__ == "ArgSortOp"]


@writes("Dot", "MatMul")
def _product(builder: Builder, node: Node, *operands: Value) -> Value:
    return builder("MatMul", *(builder.cast(x, computed_as(node.outputs[0].dtype)) for x in operands))


def _batched_product(builder: Builder, node: Node, a: Value, b: Value, batch_axes: int) -> Value:
    """Behind its batch axes, each operand is a matrix or a vector."""
    row, column = [batch_axes] * (a.ndim == batch_axes + 1), [batch_axes + 1] * (b.ndim == batch_axes + 1)
    product = _product(builder, node, builder.with_axes(a, row), builder.with_axes(b, column))
    return builder.without_axes(product, row + column)


@writes("BatchedDot")
def _batched_dot(builder: Builder, node: Node, a: Value, b: Value) -> Value:
    return _batched_product(builder, node, a, b, 1)


@writes("Blockwise")
def _blockwise(builder: Builder, node: Node, *operands: Value) -> Any:
    batch_axes = node.op.batch_ndim(node)
    if type(node.op.core_op).__name__ == "Dot":
        return _batched_product(builder, node, operands[0], operands[1], batch_axes)
    if batch_axes:
        raise NotImplementedError("over leading axes")
    return rule_for(node.op.core_op)(builder, node.op.core_op.make_node(*node.inputs), *operands)
