"""Finds the part of a graph that depends on no parameter. It keeps its dtypes where the rest runs in float32."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from accel_opt.graph.library import Node, T, Variable, op_name
from accel_opt.graph.rewrite import source_of
from accel_opt.graph.seals import with_seals
from accel_opt.graph.walk import SHAPE_OPS, held_graph, nodes_in_order

# Rounding an operand of these can change all digits of the result.
_CANCELLING = ("Add", "Sub", "Mod", "IntDiv", "Sin", "Cos", "Tan")


def following(nodes: Iterable[Node], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and what the nodes compute from their values."""
    reached = set(sources)
    for node in nodes:
        if op_name(node.outputs[0]) in SHAPE_OPS or reached.isdisjoint(node.inputs):
            continue
        if len(node.outputs) > 1 and (held := held_graph(node.op)):
            positions = [position for position, argument in enumerate(node.inputs) if argument in reached]
            reached.update(node.outputs[position] for position in reach(node, held, positions).outputs)
        else:
            reached.update(node.outputs)
    return reached


class Reach(NamedTuple):
    """By position, what some inputs of a node reach through the graph that it holds."""

    #: Those inputs, and the first values of a scan's states that come to depend on them.
    inputs: set[int]
    inner_inputs: set[int]
    outputs: set[int]


def reach(node: Node, held: tuple[list[Variable], list[Variable]], positions: Iterable[int]) -> Reach:
    inputs, outputs = held
    if op_name(node.outputs[0]) == "Scan":
        routes = node.op.get_oinp_iinp_iout_oout_mappings()
        entries, exits = routes["inner_inp_from_outer_inp"], routes["inner_out_from_outer_out"]
        starts = {output: start for output, start in routes["outer_inp_from_outer_out"].items() if entries.get(start)}
    else:
        entries, exits, starts = {n: [n] for n in range(len(inputs))}, {n: [n] for n in range(len(outputs))}, {}
    nodes, reached = nodes_in_order(outputs), set(positions)
    while True:
        inner = {n for position in reached for n in entries.get(position, ())}
        values = following(nodes, [inputs[n] for n in inner])
        results = {n for n in exits if starts.get(n) in reached or any(outputs[m] in values for m in exits[n])}
        if not (states := {starts[n] for n in results if n in starts} - reached):
            return Reach(reached, inner, results)
        reached |= states


def is_float64(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", None) == "float64"


def sealed(outputs: Sequence[Variable], data: Iterable[Variable], parameters: Iterable[Variable]) -> list[Variable]:
    """The graph with a seal on each result of 64-bit arithmetic on ``data``, where it meets the parameters.

    A rewrite would turn ``y - (end - start)`` into ``y + start - end``.
    """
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

    meeting = [node for node in nodes if not dependent.isdisjoint(node.outputs)]
    frontier = {operand for node in meeting for operand in node.inputs if needs_seal(operand, node)}
    return with_seals(outputs, frontier)


def cancels(outputs: Sequence[Variable], sources: Collection[Variable], parameters: Collection[Variable]) -> bool:
    """Whether the graph needs all digits of a source, as in a difference, before that meets a parameter."""
    nodes = nodes_in_order(outputs)
    dependent = following(nodes, parameters)
    free = set(filter(is_float64, following(nodes, sources) - dependent))
    for node in nodes:
        if free.isdisjoint(node.inputs):
            continue
        if op_name(node.outputs[0]) in _CANCELLING and node.outputs[0] in free:
            return True
        if held := held_graph(node.op):
            positions = [[n for n, v in enumerate(node.inputs) if v in group] for group in (dependent, free)]
            bound, wide = (reach(node, held, group).inner_inputs for group in positions)
            if cancels(held[1], [held[0][n] for n in wide - bound], [held[0][n] for n in bound]):
                return True
    return False
