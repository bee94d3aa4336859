"""Tells running statistics, such as batch normalization's, from the other variables that a loss updates.

A statistic describes the data of all ranks. A recurrent state has a row for each sample, and is one rank's own. A
follower, such as a target net, needs no data at all.
"""

from collections.abc import Mapping, Sequence

from accel_opt.graph.library import Node, T, Variable, is_shared, is_stream, op_name
from accel_opt.graph.residency import Container
from accel_opt.graph.updates import resolve
from accel_opt.graph.walk import SHAPE_OPS, nodes_in_order


def running_statistics(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    parameters: Sequence[Variable],
    givens: Mapping[Variable, Variable],
    updates: Mapping[Variable, Variable],
) -> list[Container]:
    """The floats whose updates see the batch only through reductions over its first axis."""
    _, updates = resolve({*inputs, *parameters}, outputs, updates, givens, no_default_updates=False)
    by_row, summaries = {*inputs, *(value for value in givens.values() if value.ndim)}, set[Variable]()
    for node in nodes_in_order(updates.values()):
        if op_name(node.outputs[0]) in SHAPE_OPS:
            continue
        if _reduces_rows(node):
            summaries.update(node.outputs)
            continue
        for reached in (by_row, summaries):
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
    return [
        Container.of(variable)
        for variable, value in updates.items()
        if not is_stream(variable) and variable.dtype in ("float32", "float64") and value in summaries - by_row
    ]


def followers_among(
    updates: Mapping[Variable, Variable], inputs: Sequence[Variable], givens: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """The updates that follow from shared variables alone, with no random draw."""
    batch = {*inputs, *givens}

    def needs_batch(variable: Variable) -> bool:
        if is_shared(variable) and (is_stream(variable) or variable.default_update is not None):
            return True
        return variable in batch

    return {
        variable: value
        for variable, value in updates.items()
        if not any(map(needs_batch, [variable, value, *(x for node in nodes_in_order([value]) for x in node.inputs)]))
    }


def _reduces_rows(node: Node) -> bool:
    name, op = op_name(node.outputs[0]), node.op
    if isinstance(op, T.elemwise.CAReduce) or name == "MaxAndArgmax":
        return op.axis is None or 0 in op.axis
    if type(getattr(op, "core_op", op)).__name__ not in ("Dot", "MatMul"):
        return False
    left = node.inputs[0]  # As in xᵀx.
    return op_name(left) == "DimShuffle" and tuple(left.owner.op.new_order) == (1, 0)
