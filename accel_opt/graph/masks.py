"""Gives ``x[mask]`` and ``nonzero`` a fixed shape, for graphs that reduce them or write them back.

Such a value is carried with all its rows, beside the mask that says which of them count. Where an op cannot work on
that form, the graph is left as it was, and is refused if a shape then depends on values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from accel_opt.graph.library import Constant, Node, T, Variable, module, op_name
from accel_opt.graph.walk import READS, WRITES, held_graph, index_of, is_mask, substitute

Entry = Variable | slice | None
Results = Sequence[Variable] | None

_NEUTRAL = {"Add": 0, "Mul": 1, "AND": 1, "OR": 0, "MulWithoutZeros": 0}
_require = module("raise_op").CheckAndRaise


class _Padded(NamedTuple):
    """Stands for those rows of ``value`` along ``axis`` for which the vector ``mask`` is true."""

    value: Variable
    axis: int
    mask: Variable

    def filled(self, other: Variable | float) -> Variable:
        """With ``other`` in the rows that do not count, which may hold anything, NaN included."""
        mask = self.mask.dimshuffle([0 if axis == self.axis else "x" for axis in range(self.value.ndim)])
        return T.switch(mask, self.value, T.cast(other, self.value.dtype))

    def for_extreme(self, *, greatest: bool) -> Variable:
        """Filled so that no such row is the maximum, or the minimum."""
        dtype = np.dtype(self.value.dtype)
        bounds = {"f": (-np.inf, np.inf), "b": (False, True)}.get(dtype.kind)
        low, high = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        check = _require(ValueError, "The mask selects nothing, so there is no maximum or minimum.")
        return check(self.filled(np.asarray(low if greatest else high, dtype)), self.mask.any())


def with_fixed_shapes(outputs: Sequence[Variable]) -> list[Variable]:
    return substitute(outputs, {}, _Padder().visit)


class _Padder:
    def __init__(self) -> None:
        self._padded: dict[Variable, _Padded] = {}
        self._masks: dict[Variable, Variable] = {}
        #: The shapes of padded values, and their numbers of rows with the mask of each.
        self._shapes: dict[Variable, list[Variable]] = {}
        self._counts: dict[Variable, Variable] = {}
        #: Indices that are distinct and in range in every row; and those that count the rows from 0.
        self._distinct: set[Variable] = set()
        self._ranks: set[Variable] = set()

    def visit(self, node: Node) -> Results:
        """Other outputs for a node whose results have a fixed shape. Those that have none are noted."""
        name = type(node.op).__name__
        if name in READS + WRITES:
            return self._index(node, writes=name in WRITES)
        if name == "Nonzero":
            self._padded.update(zip(node.outputs, self._nonzero(node.inputs[0]), strict=True))
        elif name in ("Alloc", "ARange") and not self._counts.keys().isdisjoint(node.inputs):
            self._sized(node)
        elif not self._padded.keys().isdisjoint(node.inputs):
            return self._handler(node, name)(node)
        return None

    def _handler(self, node: Node, name: str) -> Callable[[Node], Results]:
        if isinstance(node.op, T.elemwise.Elemwise):
            return self._elemwise
        if isinstance(node.op, T.elemwise.CAReduce):
            return self._reduce
        return {
            **dict.fromkeys(["Softmax", "LogSoftmax", "SoftmaxGrad"], self._softmax),
            **dict.fromkeys(["Argmax", "MaxAndArgmax"], self._argmax),
            **dict.fromkeys(["SpecifyShape", "Unbroadcast"], self._same),
            **dict.fromkeys(["Shape", "Shape_i"], self._shape),
            **dict.fromkeys(["Dot", "MatMul", "Blockwise"], self._dot),
            "DimShuffle": self._shuffle,
            "Reshape": self._flatten,
        }.get(name, self._inline)

    def _nonzero(self, x: Variable) -> list[_Padded]:
        if x not in self._masks:
            equal = module("graph.basic").equal_computations
            twin = next((mask for other, mask in self._masks.items() if equal([x], [other])), None)
            self._masks[x] = T.neq(x, 0).flatten() if twin is None else twin
        places, indices = T.arange(x.size), list[Variable]()
        for axis in reversed(range(x.ndim)):
            indices.insert(0, places % x.shape[axis])
            places = places // x.shape[axis]
        self._distinct.update(indices)
        return [_Padded(index, 0, self._masks[x]) for index in indices]

    def _note(self, node: Node, like: _Padded, *values: Variable, axis: int | None = None) -> None:
        for output, value in zip(node.outputs, values, strict=True):
            self._padded[output] = _Padded(value, like.axis if axis is None else axis, like.mask)

    def _aligned(self, operands: Sequence[Variable]) -> tuple[_Padded, list[Variable]] | None:
        """The operands with all their rows, if they have one mask between them or are the same for all rows."""
        padded = [self._padded[operand] for operand in operands if operand in self._padded]
        first = padded[0]
        if any(other.mask is not first.mask or other.axis != first.axis for other in padded):
            return None
        if not all(operand in self._padded or operand.type.broadcastable[first.axis] for operand in operands):
            return None
        return first, [self._padded[operand].value if operand in self._padded else operand for operand in operands]

    def _elemwise(self, node: Node) -> None:
        if aligned := self._aligned(node.inputs):
            self._note(node, aligned[0], *node.op(*aligned[1], return_list=True))

    def _same(self, node: Node) -> None:
        if (x := self._padded.get(node.inputs[0])) and node.outputs[0].type.shape[x.axis] is None:
            self._note(node, x, node.op(x.value, *node.inputs[1:]))

    def _flatten(self, node: Node) -> None:
        if (x := self._padded.get(node.inputs[0])) and node.inputs[0].ndim == node.outputs[0].ndim == 1:
            self._note(node, x, x.value)

    def _shuffle(self, node: Node) -> None:
        x, order = self._padded[node.inputs[0]], list(node.op.new_order)
        if x.axis in order:
            self._note(node, x, x.value.dimshuffle(order), axis=order.index(x.axis))

    def _softmax(self, node: Node) -> None:
        if aligned := self._aligned(node.inputs):
            x, values = aligned
            if x.axis in _axes(node):
                other = -np.inf if len(values) == 1 else 0
                values = [x._replace(value=value).filled(other) for value in values]
            self._note(node, x, node.op(*values))

    def _reduce(self, node: Node) -> Results:
        operand, name = node.inputs[0], type(node.op.scalar_op).__name__
        x, axes = self._padded[operand], _axes(node)
        if x.axis not in axes:
            self._note(node, x, node.op(x.value), axis=x.axis - sum(axis < x.axis for axis in axes))
        elif name == "Add" and op_name(operand) == "Exp" and x.value.owner.inputs[0].dtype.startswith("float"):
            # The library stabilizes the log of this sum only while it sees the exponential.
            return [node.op(T.exp(x._replace(value=x.value.owner.inputs[0]).filled(-np.inf)))]
        elif name in _NEUTRAL:
            return [node.op(x.filled(_NEUTRAL[name]))]
        elif name.endswith(("Maximum", "Minimum")):
            return [node.op(x.for_extreme(greatest=name.endswith("Maximum")))]
        return None

    def _argmax(self, node: Node) -> Results:
        x, axes = self._padded[node.inputs[0]], _axes(node)
        if x.axis not in axes:
            self._note(node, x, *node.op(x.value, return_list=True), axis=x.axis - sum(a < x.axis for a in axes))
            return None
        *maximum, place = node.op(x.for_extreme(greatest=True), return_list=True)
        return [*maximum, T.maximum(_ranks(x.mask)[place], 0) if len(axes) == 1 else node.outputs[-1]]

    def _dot(self, node: Node) -> Results:
        if type(getattr(node.op, "core_op", node.op)).__name__ not in ("Dot", "MatMul"):
            return None
        (a, b), (left, right) = node.inputs, map(self._padded.get, node.inputs)
        if max(a.ndim, b.ndim) > 2:
            return None
        if left and right:
            if left.mask is right.mask and (left.axis, right.axis) == (a.ndim - 1, 0):
                return [node.op(left.filled(0), right.filled(0))]
        elif left and left.axis < a.ndim - 1:
            self._note(node, left, node.op(left.value, b))
        elif right and right.axis == 1:
            self._note(node, right, node.op(a, right.value), axis=a.ndim - 1)
        return None

    def _shape(self, node: Node) -> Results:
        x = self._padded[node.inputs[0]]
        lengths = [x.mask.sum(dtype="int64") if a == x.axis else x.value.shape[a] for a in range(x.value.ndim)]
        self._counts[lengths[x.axis]] = x.mask
        if hasattr(node.op, "i"):
            return [lengths[node.op.i]]
        self._shapes[shape := T.stack(lengths)] = lengths
        return [shape]

    def _sized(self, node: Node) -> None:
        """``arange(n)`` and arrays of one value, where n is a number of rows."""
        first, *rest = node.inputs
        sized = [position for position, length in enumerate(rest) if length in self._counts]
        if len(sized) != 1:
            return
        mask = self._counts[rest[sized[0]]]
        if op_name(node.outputs[0]) == "ARange":
            if sized == [0] and [getattr(v, "data", None) for v in (first, rest[1])] == [0, 1]:
                self._padded[node.outputs[0]] = _Padded(_ranks(mask).astype(node.op.dtype), 0, mask)
                self._ranks.add(node.outputs[0])
        elif all(first.type.broadcastable):
            rest[sized[0]] = mask.shape[0]
            self._padded[node.outputs[0]] = _Padded(T.alloc(first, *rest), sized[0], mask)

    def _inline(self, node: Node) -> Results:
        if not isinstance(node.op, module("compile.builders").OpFromGraph) or not (held := held_graph(node.op)):
            return None
        return substitute(held[1], dict(zip(held[0], node.inputs, strict=True)), self.visit)

    def _index(self, node: Node, *, writes: bool) -> Results:
        x, operands = node.inputs[0], node.inputs[1 + writes :]
        if x in self._shapes and not writes and len(operands) == 1 and not node.outputs[0].ndim:
            return [self._shapes[x][int(operands[0].data)]] if isinstance(operands[0], Constant) else None
        masked = any(is_mask(operand) and not isinstance(operand, Constant) for operand in operands)
        if not masked and self._padded.keys().isdisjoint(node.inputs):
            return None
        if (located := self._locate(x, [_entry(entry) for entry in index_of(node.op, operands)])) is None:
            return None
        part, distinct = located
        if not writes:
            self._padded[node.outputs[0]] = part
            return None
        y = T.shape_padleft(node.inputs[1], part.value.ndim - node.inputs[1].ndim)
        if masked and index_of(node.op, [0] * len(operands)) == (0,) and all(y.type.broadcastable):
            return None  # One value under one mask has a rule of its own.
        if y is not node.inputs[1]:
            self.visit(y.owner)
        self._padded[model := part.value.type()] = part
        overwrites = node.op.set_instead_of_inc
        replaces = overwrites or getattr(node.op, "ignore_duplicates", False)
        if (replaces and not distinct) or not (aligned := self._aligned([model, y])):
            return None
        value = part._replace(value=aligned[1][1]).filled(part.value if overwrites else 0)
        written = (T.set_subtensor if overwrites else T.inc_subtensor)(part.value, value)
        if x not in self._padded:
            return [written]
        self._note(node, self._padded[x], written)
        return None

    def _locate(self, x: Variable, index: list[Entry]) -> tuple[_Padded, bool] | None:
        """``x[index]`` with all its rows, and whether no two of those are one element of x."""
        source = self._padded.get(x)
        value = source.value if source else x
        entries: list[Variable | slice | _Padded] = []
        for entry in index:
            if entry is None:
                return None
            if isinstance(entry, slice):
                entries.append(entry)
            elif is_mask(entry) and not source:
                check = _require(IndexError, "A mask's shape is not that of the axes that it selects from.")
                value = check(value, *(T.eq(entry.shape[a], x.shape[len(entries) + a]) for a in range(entry.ndim)))
                entries += self._nonzero(entry)
            else:
                entries.append(self._padded.get(entry, entry))
        if source:
            entries += [slice(None)] * (x.ndim - len(entries))
            if (own := index[source.axis] if source.axis < len(index) else slice(None)) == slice(None):
                if not all(isinstance(e, slice) or (not isinstance(e, _Padded) and not e.ndim) for e in entries):
                    return None
                axis = sum(isinstance(entry, slice) for entry in entries[: source.axis])
                return _Padded(value[tuple(entries)], axis, source.mask), True
            if isinstance(own, slice) or own not in self._ranks or self._padded[own].mask is not source.mask:
                return None
            entries[source.axis] = _Padded(rows := T.arange(source.mask.shape[0]), 0, source.mask)
            self._distinct.add(rows)
        return self._gather(value, entries)

    def _gather(self, x: Variable, entries: Sequence[Variable | slice | _Padded]) -> tuple[_Padded, bool] | None:
        places = [n for n, entry in enumerate(entries) if not isinstance(entry, slice)]
        vectors = [entry for entry in entries if isinstance(entry, _Padded)]
        if not vectors or any(v.mask is not vectors[0].mask or v.value.ndim != 1 or is_mask(v.value) for v in vectors):
            return None
        if any(not isinstance(entry, slice | _Padded) and entry.ndim for entry in entries):
            return None
        # An index in a row that does not count may be out of range.
        index = [
            (e.value if e.value in self._distinct else e.filled(0)) if isinstance(e, _Padded) else e for e in entries
        ]
        adjacent = places[-1] - places[0] == len(places) - 1
        part = _Padded(x[tuple(index)], places[0] if adjacent else 0, vectors[0].mask)
        return part, all(vector.value in self._distinct for vector in vectors)


def _axes(node: Node) -> list[int]:
    ndim = node.inputs[0].ndim
    return list(range(ndim)) if node.op.axis is None else [int(axis) % ndim for axis in np.ravel(node.op.axis)]


def _ranks(mask: Variable) -> Variable:
    """Where each row that counts stands among those."""
    return T.cumsum(mask.astype("int64")) - 1


def _entry(entry: Entry) -> Entry:
    """Some versions hold a slice, or None, in a variable."""
    if entry is None or isinstance(entry, slice) or hasattr(entry.type, "dtype"):
        return entry
    if isinstance(entry, Constant):
        return entry.data
    return slice(*map(_entry, entry.owner.inputs))
