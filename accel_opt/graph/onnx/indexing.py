"""Reading and writing subtensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.graph.library import Node
from accel_opt.graph.onnx.arithmetic import computed_as
from accel_opt.graph.onnx.builder import Builder, Value
from accel_opt.graph.onnx.translation import require_known, writes
from accel_opt.graph.walk import READS, WRITES, index_of

_FAR = np.iinfo(np.int64).max


@writes("MakeSlice")
def _make_slice(builder: Builder, node: Node, *bounds: Value | None) -> slice:
    return slice(*bounds)


def _plain(builder: Builder, entry: Any) -> Any:
    """Python integers for known scalars, and indices for a known mask of one axis."""
    if isinstance(entry, slice):
        return slice(*(_plain(builder, part) for part in (entry.start, entry.stop, entry.step)))
    if isinstance(entry, Value) and entry.dtype == bool:
        if entry.known is None or entry.ndim != 1:
            raise NotImplementedError("with a mask, unless that is a constant vector")
        return builder.integers(np.flatnonzero(entry.known))
    return entry.integer if isinstance(entry, Value) and entry.known is not None and not entry.ndim else entry


def _is_known(entry: Any) -> bool:
    parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry]
    return not any(isinstance(part, Value) for part in parts)


def _as_value(builder: Builder, entry: Value | int) -> Value:
    return builder.cast(entry, np.int64) if isinstance(entry, Value) else builder.integers(entry)


def _slice(builder: Builder, x: Value, axis: int, part: slice) -> Value:
    if part == slice(None):
        return x
    step = int(require_known(_as_value(builder, 1 if part.step is None else part.step), "a slice's step"))
    ends = (0, _FAR) if step > 0 else (-1, -_FAR)
    bounds = [end if bound is None else bound for bound, end in zip((part.start, part.stop), ends, strict=True)]
    return builder("Slice", x, *(builder.vector([_as_value(builder, entry)]) for entry in (*bounds, axis, step)))


def _read_at(builder: Builder, x: Value, index: Sequence[Any]) -> Value:
    """As numpy reads: the axes of the index arrays stand in their place if they are adjacent, and else in front."""
    x = builder.with_axes(x, [axis for axis, entry in enumerate(index) if entry is None])
    picks = {}
    for axis, entry in enumerate(index):
        if isinstance(entry, slice):
            x = _slice(builder, x, axis, entry)
        elif entry is not None:
            picks[axis] = _as_value(builder, entry)
    axes = list(picks)
    if len(picks) <= 1 or not any(pick.ndim for pick in picks.values()):
        for axis in reversed(axes):
            x = builder("Gather", x, picks[axis], axis=axis)
        return x
    lengths = builder.lengths(functools.reduce(functools.partial(builder, "Add"), picks.values()))
    columns = [builder.with_axes(builder.broadcast(pick, lengths), [-1]) for pick in picks.values()]
    x = builder.transpose(x, axes + [axis for axis in range(x.ndim) if axis not in picks])
    x = builder("GatherND", x, builder("Concat", *columns, axis=-1))
    count, before = len(lengths), axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return builder.transpose(x, [*range(count, count + before), *range(count), *range(count + before, x.ndim)])


@writes(*READS)
def _read(builder: Builder, node: Node, x: Value, *operands: Any) -> Value:
    index = [_plain(builder, entry) for entry in index_of(node.op, operands)]
    if x.items and len(index) == 1 and index[0] is not None and _is_known(index[0]):
        picked = x.items[index[0]]
        return picked if isinstance(picked, Value) else builder.vector(picked, x.dtype)
    return _read_at(builder, x, index)


@writes(*WRITES)
def _write(builder: Builder, node: Node, x: Value, y: Value, *operands: Any) -> Value:
    overwrite, dtype, entries = node.op.set_instead_of_inc, computed_as(x.dtype), index_of(node.op, operands)
    x, y = builder.cast(x, dtype), builder.cast(y, dtype)
    if len(entries) == 1 and isinstance(mask := entries[0], Value) and mask.dtype == bool and set(y.shape) <= {1}:
        mask, y = builder.with_axes(mask, range(mask.ndim, x.ndim)), builder.without_axes(y, range(y.ndim))
        return builder("Where", mask, y if overwrite else builder("Add", x, y), x)
    index = [_plain(builder, entry) for entry in entries]
    if not overwrite and getattr(node.op, "ignore_duplicates", False):
        overwrite, y = True, builder("Add", _read_at(builder, x, index), y)
    if overwrite and len(index) == 1 and index[0] == slice(None, getattr(index[0], "stop", None)):
        # So a scan's buffer gets its initial values.
        head = builder.broadcast(y, builder.lengths(_read_at(builder, x, index)))
        return builder("Concat", head, _slice(builder, x, 0, slice(builder.lengths(head)[0], None)), axis=0)
    # Reading the same index from an array of positions tells where each element goes.
    flat = functools.partial(builder.reshape, lengths=[builder.integers(-1)])
    positions = builder("Range", builder.integers(0), builder("Size", x), builder.integers(1))
    places = _read_at(builder, builder.reshape(positions, builder.lengths(x)), index)
    y = builder.broadcast(y, builder.lengths(places))
    written = builder("ScatterElements", flat(x), flat(places), flat(y), reduction="none" if overwrite else "add")
    return builder.reshape(written, builder.lengths(x))
