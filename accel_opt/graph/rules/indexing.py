"""Reading and writing subtensors."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import checks
from accel_opt.graph.checks import Checked
from accel_opt.graph.library import Node, Variable, op_name
from accel_opt.graph.lowering import Precision, Rule, is_known, lowers
from accel_opt.graph.rules.shapes import require_declared
from accel_opt.graph.walk import READS, WRITES, index_of, is_mask, roots


def _plain(entry: Any) -> Any:
    """Python integers for known scalars, so that JAX slices and does not gather; no narrow integers."""
    if isinstance(entry, slice):
        return slice(_plain(entry.start), _plain(entry.stop), _plain(entry.step))
    if entry is None or isinstance(entry, int) or entry.dtype == bool:
        return entry
    if is_known(entry) and entry.ndim == 0:
        return int(entry)
    return entry.astype(np.int32) if entry.dtype.itemsize < 4 else entry


def _static_operands(node: Node, first: int) -> Iterator[int]:
    """Slice bounds and masks decide the shape of the result."""
    for entry in index_of(node.op, range(first, len(node.inputs))):
        if isinstance(entry, slice):
            yield from (bound for bound in (entry.start, entry.stop, entry.step) if bound is not None)
        elif is_mask(node.inputs[entry]):
            yield entry


def _indexed_axes(node: Node, first: int, given: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """For each operand that holds integer indices: its position, and the axis that it indexes."""
    axis = 0
    for entry in index_of(node.op, range(first, len(given))):
        if isinstance(entry, slice) or isinstance(given[entry], slice):
            axis += 1
        elif is_mask(node.inputs[entry]):
            axis += given[entry].ndim
        elif given[entry] is not None:
            yield entry, axis
            axis += 1


def index_limits(node: Node, given: Sequence[Any]) -> Iterator[tuple[Variable, int]]:
    """The variables that ``node`` uses as indices, each with the length of its axis."""
    name = op_name(node.outputs[0])
    if name in READS + WRITES:
        for position, axis in _indexed_axes(node, 1 if name in READS else 2, given):
            yield node.inputs[position], given[0].shape[axis]


def _is_argmax_within(index: Variable, x: Variable, axis: int) -> bool:
    """Whether the index is the argmax along that same axis of ``x``, and so in range whatever the shapes are."""
    while op_name(index) == "Cast" and index.dtype in ("int32", "int64"):
        index = index.owner.inputs[0]
    if op_name(index) not in ("Argmax", "MaxAndArgmax") or index is not index.owner.outputs[-1]:
        return False
    return index.owner.inputs[0] is x and tuple(index.owner.op.axis or ()) == (axis,)


def out_of_range(index: jax.Array, variable: Variable, lowest: int, length: int) -> jax.Array | None:
    """XLA would clamp such an index, or drop its write."""
    limits = np.iinfo(index.dtype)
    tests = [index < lowest] if limits.min < lowest else []
    tests += [index >= length] if limits.max >= length else []
    if not tests:
        return None
    sources = ", ".join(root.name for root in roots([variable]) if root.name)
    message = f"An index is out of range for an axis of length {length}." + (sources and f" It comes from {sources}.")
    return checks.fault_if(functools.reduce(jnp.logical_or, tests).any(), IndexError, message)


def _checked_index(node: Node, first: int, given: Sequence[Any]) -> tuple[tuple[Any, ...], jax.Array | None]:
    faults = []
    for position, axis in _indexed_axes(node, first, given):
        index, variable, length = given[position], node.inputs[position], given[0].shape[axis]
        if is_known(index):
            if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
                raise IndexError(f"an index is out of range for an axis of length {length}")
        elif not _is_argmax_within(variable, node.inputs[0], axis):
            faults.append(out_of_range(index, variable, -length, length))
    return tuple(map(_plain, index_of(node.op, given[first:]))), checks.first(faults)


@lowers(*READS)
def _read(node: Node, _: Precision) -> Rule:
    def read(*given: Any) -> Checked:
        index, fault = _checked_index(node, 1, given)
        return Checked([jnp.asarray(given[0])[index]], fault)

    return Rule(read, static=list(_static_operands(node, 1)))


def _write_region(x: Any, y: Any, index: tuple[Any, ...], overwrite: bool) -> Any:
    """Write to plain slices without a scatter, which is slow, and aborts XLA 0.10 beside a reversal."""
    picks = [range(length)[entry] for length, entry in zip(x.shape, index + (slice(None),) * x.ndim, strict=False)]
    y = jnp.broadcast_to(y, [len(pick) for pick in picks if isinstance(pick, range)])
    if y.size == 0:
        return x
    spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
    y = jnp.flip(y.reshape([len(span) for span in spans]), [a for a, span in enumerate(spans) if span.step < 0])
    spans = [span if span.step > 0 else span[::-1] for span in spans]
    gaps = [(span[0], length - 1 - span[-1], span.step - 1) for span, length in zip(spans, x.shape, strict=True)]
    spread = jax.lax.pad(y, np.zeros((), y.dtype), gaps)
    return jnp.where(jax.lax.pad(jnp.ones(y.shape, bool), False, gaps), spread, x) if overwrite else x + spread


@lowers(*WRITES)
def _write(node: Node, _: Precision) -> Rule:
    overwrite = node.op.set_instead_of_inc

    def write(x: Any, y: Any, *operands: Any) -> Checked:
        index, fault = _checked_index(node, 2, [x, y, *operands])
        if op_name(node.outputs[0]) == "AdvancedIncSubtensor1":
            require_declared(node.inputs[1], y.shape, (len(operands[0]), *x.shape[1:]))
        return Checked([write_at(jnp.asarray(x), y.astype(x.dtype), index)], fault)

    def write_if(condition: jax.Array, x: Any, y: Any, *operands: Any) -> jax.Array:
        x, index = jnp.asarray(x), tuple(map(_plain, index_of(node.op, operands)))
        return write_at(x, jnp.where(condition, y.astype(x.dtype), x[index] if overwrite else x.dtype.type(0)), index)

    def write_at(x: jax.Array, y: Any, index: tuple[Any, ...]) -> jax.Array:
        if all(isinstance(entry, int | slice) for entry in index):
            return _write_region(x, y, index, overwrite)
        place = x.at[index]
        if overwrite:
            return place.set(y)
        return place.set(place.get() + y) if getattr(node.op, "ignore_duplicates", False) else place.add(y)

    def write_where(x: Any, y: Any, mask: Any) -> Any:
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return jnp.where(mask, y if overwrite else x + y, x)

    one_value = all(node.inputs[1].type.broadcastable)
    if one_value and index_of(node.op, range(2, len(node.inputs))) == (2,) and is_mask(node.inputs[2]):
        return Rule(lambda x, y, mask: write_where(x, y.reshape(()), mask))
    return Rule(write, static=list(_static_operands(node, 2)), write_if=write_if)


@lowers("UnravelIndex")
def _unravel(node: Node, _: Precision) -> Rule:
    """The libraries' rule ignores the order."""
    step = -1 if node.op.order == "F" else 1

    def checked(index: jax.Array, shape: np.ndarray) -> Checked:
        places = jnp.unravel_index(index, shape.tolist()[::step])[::step]
        return Checked(places, out_of_range(index, node.inputs[0], 0, math.prod(shape.tolist())))

    return Rule(checked, static=[1])


def _within(node: Node, position: int, index: jax.Array, length: int, mode: str) -> tuple[jax.Array, jax.Array | None]:
    """The index that numpy's ``mode`` makes of it, and the fault of one that is out of range."""
    index = jnp.asarray(index, int)
    fault = out_of_range(index, node.inputs[position], 0, length) if mode == "raise" else None
    return index % length if mode == "wrap" else index.clip(0, length - 1), fault


@lowers("RavelMultiIndex")
def _ravel(node: Node, _: Precision) -> Rule:
    def checked(*given: Any) -> Checked:
        shape = given[-1].tolist()
        places, faults = zip(
            *(_within(node, n, given[n], size, node.op.mode) for n, size in enumerate(shape)), strict=True
        )
        return Checked([jnp.ravel_multi_index(places, shape, "clip", node.op.order)], checks.first(faults))

    return Rule(checked, static=[len(node.inputs) - 1])


@lowers("Choose")
def _choose(node: Node, _: Precision) -> Rule:
    def checked(index: jax.Array, choices: jax.Array) -> Checked:
        index, fault = _within(node, 0, index, len(choices), node.op.mode)
        return Checked([jnp.choose(index, jnp.asarray(choices), mode="clip")], fault)

    return Rule(checked)


@lowers("PermuteRowElements")
def _permute(node: Node, _: Precision) -> Rule:
    def checked(x: jax.Array, order: jax.Array, inverse: np.ndarray | None = None) -> Checked:
        x, order = jnp.broadcast_arrays(x, order)
        fault = out_of_range(order, node.inputs[1], -x.shape[-1], x.shape[-1])
        if node.op.inverse if inverse is None else inverse:
            order = jnp.argsort(order % x.shape[-1])
        return Checked([jnp.take_along_axis(x, order, -1)], fault)

    return Rule(checked, static=range(2, len(node.inputs)))


@lowers("FillDiagonal", "FillDiagonalOffset")
def _fill_diagonal(node: Node, _: Precision) -> Rule:
    def fill(x: jax.Array, value: jax.Array, offset: jax.Array | int = 0) -> jax.Array:
        first, *others = jnp.indices(x.shape, sparse=True)
        return jnp.where(functools.reduce(jnp.logical_and, [first + offset == other for other in others]), value, x)

    return Rule(fill)


@lowers("MakeSlice")
def _make_slice(node: Node, _: Precision) -> Rule:
    return Rule(slice, static=range(3))
