"""The parameters that ``scale_conv_grads`` stands for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from accel_opt.graph.library import Constant, Node, T, Variable, is_shared, is_variable, op_name
from accel_opt.graph.residency import Container
from accel_opt.graph.walk import SHAPE_OPS, held_graph, nodes_in_order, passed_in

#: Whether to take the convolutions; or shared variables and layers, or one of either.
Trunk: TypeAlias = bool | Variable | Iterable[Variable]
_FORWARD = ("Conv2d", "AbstractConv2d")
_VIEWS = ("DimShuffle", "SpecifyShape", "Unbroadcast", "Pool2d", "Pool")


class _Kind(NamedTuple):
    #: The shared variables of a value that follows from nothing else. None if it depends on data.
    weights: frozenset[Container] | None
    #: Whether it is what a convolution gave, changed at most element by element or by pooling.
    is_map: bool = False


def in_trunk(trunk: Trunk, loss: Variable, parameters: Sequence[Variable]) -> list[bool]:
    """For each parameter."""
    own = [Container.of(parameter) for parameter in parameters]
    if trunk is False:
        return [False] * len(own)
    found: set[Container] = set()
    if trunk is True:
        _search([loss], {}, found)
    else:
        found.update(map(Container.of, _listed(trunk)))
        if strangers := [container.name or "a variable" for container in found if container not in own]:
            raise ValueError(f"scale_conv_grads names {', '.join(sorted(strangers))}, which the target does not train.")
    if found.isdisjoint(own):
        raise ValueError(
            "scale_conv_grads is set, but no parameter belongs to a convolution in the loss. "
            "Pass it the trunk's layers or shared variables in place of True."
        )
    return [container in found for container in own]


def _listed(trunk: Trunk) -> list[Variable]:
    alone = is_variable(trunk) or hasattr(trunk, "get_params") or not isinstance(trunk, Iterable)
    items: list[Variable] = [trunk] if alone else list(trunk)  # type: ignore[arg-type]
    listed = [v for item in items for v in (item.get_params(trainable=True) if hasattr(item, "get_params") else [item])]
    if not all(map(is_shared, listed)):
        raise TypeError(f"scale_conv_grads must be True, False, or layers and shared variables, not {trunk!r}.")
    return listed


def _search(outputs: Sequence[Variable], given: Mapping[Variable, _Kind], found: set[Container]) -> list[_Kind]:
    """Add the filters to ``found``, and the biases and gains of what they give. Returns the outputs' kinds."""
    kinds = dict(given)

    def kind_of(variable: Variable) -> _Kind:
        if variable in kinds:
            return kinds[variable]
        if is_shared(variable):
            return _Kind(frozenset([Container.of(variable)]))
        return _Kind(frozenset() if isinstance(variable, Constant) else None)

    for node in nodes_in_order(outputs):
        kinds.update(zip(node.outputs, _visit(node, list(map(kind_of, node.inputs)), found), strict=False))
    return list(map(kind_of, outputs))


def _visit(node: Node, operands: Sequence[_Kind], found: set[Container]) -> list[_Kind]:
    name, weights = op_name(node.outputs[0]), [operand.weights for operand in operands]
    if name in SHAPE_OPS:
        return [_Kind(frozenset())]
    if name in _FORWARD:
        found.update(weights[1] or ())
        return [_Kind(None, is_map=True)]
    if held := held_graph(node.op):
        inner = _search(held[1], {held[0][n]: operands[outer] for outer, n in passed_in(node).items()}, found)
        if name != "Scan":
            return inner
    is_map = any(operand.is_map for operand in operands) and (
        name in _VIEWS or isinstance(node.op, T.elemwise.Elemwise)
    )
    if is_map:
        found.update(*filter(None, weights))
    joined = None if None in weights else frozenset[Container]().union(*filter(None, weights))
    return [_Kind(joined, is_map)] * len(node.outputs)
