"""Finds the part of a graph that depends on no parameter. It keeps its dtypes where the rest runs in float32."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from accel_opt.graph.library import Apply, Node, Op, T, Variable, op_name
from accel_opt.graph.rewrite import source_of
from accel_opt.graph.walk import SHAPE_OPS, held_graph, nodes_in_order, passed_in, substitute

# Rounding an operand of these can change all digits of the result.
_CANCELLING = ("Add", "Sub", "Mod", "IntDiv", "Sin", "Cos", "Tan")


class Sealed(Op):
    """The identity, which no rewrite sees through. One would turn ``y - (end - start)`` into ``y + start - end``."""

    __props__ = ()

    def make_node(self, x: Variable) -> Node:
        return Apply(self, [x], [x.type()])

    def perform(self, node: Node, inputs: Sequence[np.ndarray], outputs: list[list[np.ndarray]]) -> None:
        outputs[0][0] = inputs[0]


def following(nodes: Iterable[Node], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and what the nodes compute from their values."""
    reached = set(sources)
    for node in nodes:
        if op_name(node.outputs[0]) not in SHAPE_OPS and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def is_float64(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", None) == "float64"


def sealed(outputs: Sequence[Variable], data: Iterable[Variable], parameters: Iterable[Variable]) -> list[Variable]:
    """The graph with a seal on each result of 64-bit arithmetic on ``data``, where it meets the parameters."""
    nodes = nodes_in_order(outputs)
    dependent = following(nodes, parameters)
    free = following(nodes, data) - dependent
    wide = following(nodes, filter(is_float64, free)) - dependent

    def needs_seal(operand: Variable, node: Node) -> bool:
        if operand not in free or not isinstance(operand.type, T.TensorType) or source_of(operand).owner is None:
            return False
        if operand.dtype.startswith("float"):
            return operand in wide
        return isinstance(node.op, T.elemwise.Elemwise) and is_float64(node.outputs[0])

    meeting = [node for node in nodes if node.outputs[0] in dependent]
    frontier = {operand for node in meeting for operand in node.inputs if needs_seal(operand, node)}
    originals = iter(nodes)  # They are rebuilt in this order.

    def seal(node: Node) -> list[Variable]:
        pairs = zip(next(originals).outputs, node.outputs, strict=True)
        return [Sealed()(new) if old in frontier else new for old, new in pairs]

    return substitute(outputs, {}, seal) if frontier else list(outputs)


def cancels(outputs: Sequence[Variable], source: Variable, parameters: Collection[Variable]) -> bool:
    """Whether the graph needs all digits of ``source``, as in a difference, before that meets a parameter."""
    nodes = nodes_in_order(outputs)
    dependent = following(nodes, parameters)
    free = set(filter(is_float64, following(nodes, [source]) - dependent))
    for node in nodes:
        if free.isdisjoint(node.inputs):
            continue
        if op_name(node.outputs[0]) in _CANCELLING and node.outputs[0] in free:
            return True
        if held := held_graph(node.op):
            outer = {held[0][inner]: node.inputs[position] for position, inner in passed_in(node).items()}
            inner_parameters = [v for v in held[0] if v not in outer or outer[v] in dependent]
            if any(cancels(held[1], v, inner_parameters) for v in outer if outer[v] in free):
                return True
    return False
