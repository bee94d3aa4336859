"""Ops that read or make shapes, and those that only move elements."""

import dataclasses

import numpy as np

from accel_opt.graph.library import Node
from accel_opt.graph.lowering import ASSERTIONS
from accel_opt.graph.onnx.arithmetic import computed_as
from accel_opt.graph.onnx.builder import Builder, Value
from accel_opt.graph.onnx.control import inline
from accel_opt.graph.onnx.translation import require_known, writes
from accel_opt.graph.seals import Sealed


@writes("ScalarFromTensor", "TensorFromScalar", "ViewOp", "Unbroadcast", "CpuContiguous", *ASSERTIONS, Sealed)
def _identity(builder: Builder, node: Node, x: Value, *_: Value) -> Value:
    return x


@writes("SpecifyShape")
def _specify_shape(builder: Builder, node: Node, x: Value, *lengths: Value | None) -> Value:
    told = [length.integer if length else None for length in lengths]
    return dataclasses.replace(x, shape=tuple(b if a is None else a for a, b in zip(x.shape, told, strict=True)))


@writes("Shape")
def _shape(builder: Builder, node: Node, x: Value) -> Value:
    return builder.vector(builder.lengths(x))


@writes("Shape_i")
def _length(builder: Builder, node: Node, x: Value) -> Value:
    return builder.lengths(x)[node.op.i]


@writes("MakeVector")
def _make_vector(builder: Builder, node: Node, *items: Value) -> Value:
    return builder.vector(items, node.op.dtype)


@writes("Reshape")
def _reshape(builder: Builder, node: Node, x: Value, shape: Value) -> Value:
    return builder.reshape(x, builder.items(dataclasses.replace(shape, shape=(node.outputs[0].ndim,))))


@writes("DimShuffle")
def _shuffle(builder: Builder, node: Node, x: Value) -> Value:
    kept = [axis for axis in node.op.new_order if axis != "x"]
    x = builder.without_axes(x, [axis for axis in range(x.ndim) if axis not in kept])
    x = builder.transpose(x, [sorted(kept).index(axis) for axis in kept])
    return builder.with_axes(x, [place for place, axis in enumerate(node.op.new_order) if axis == "x"])


@writes("Alloc", "BroadcastTo")
def _alloc(builder: Builder, node: Node, x: Value, *lengths: Value) -> Value:
    return builder.broadcast(x, lengths)


@writes("AllocEmpty")
def _alloc_empty(builder: Builder, node: Node, *lengths: Value) -> Value:
    return builder.broadcast(builder.constant(0, node.op.dtype), lengths)


@writes("ARange")
def _arange(builder: Builder, node: Node, *bounds: Value) -> Value:
    return builder("Range", *(builder.cast(x, computed_as(node.op.dtype)) for x in bounds))


@writes("Join")
def _join(builder: Builder, node: Node, *given: Value) -> Value:
    own_axis, dtype = hasattr(node.op, "axis"), node.outputs[0].dtype
    axis, parts = (node.op.axis, given) if own_axis else (int(require_known(given[0], "its axis")), given[1:])
    if all(part.ndim == 1 and (part.items or part.known is not None) for part in parts):
        return builder.vector([item for part in parts for item in builder.items(part)], dtype)
    return builder("Concat", *(builder.cast(part, dtype) for part in parts), axis=axis)


@writes("Split")
def _split(builder: Builder, node: Node, x: Value, *rest: Value) -> list[Value]:
    axis = int(require_known(rest[0], "its axis")) if len(rest) == 2 else node.op.axis
    return builder.several("Split", len(node.outputs), x, builder.cast(rest[-1], np.int64), axis=axis)


@writes("Repeat")
def _repeat(builder: Builder, node: Node, x: Value, repeats: Value) -> Value:
    x, axis = (builder.reshape(x, [builder.integers(-1)]), 0) if node.op.axis is None else (x, node.op.axis)
    length = int(require_known(builder.lengths(x)[axis], "the length of its axis"))
    sources = np.arange(length).repeat(require_known(repeats, "a count"))
    return builder("Gather", x, builder.integers(sources), axis=axis)


@writes("Pad")
def _pad(builder: Builder, node: Node, x: Value, widths: Value, *rest: Value) -> Value | list[Value]:
    mode = node.op.pad_mode
    if mode not in ("constant", "edge", "reflect") or any(value.ndim for value in rest):
        return inline(builder, node, x, widths, *rest)
    pairs = np.broadcast_to(require_known(widths, "its width"), (x.ndim, 2))
    wide, *filler = (builder.cast(value, computed_as(x.dtype)) for value in (x, *rest))
    return builder("Pad", wide, builder.integers(pairs.T.ravel()), *filler, mode=mode)
