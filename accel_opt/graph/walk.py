"""Traversal and substitution, without recursion and alike on both libraries."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from accel_opt.graph.library import Constant, Node, Op, Variable

SHAPE_OPS = ("Shape", "Shape_i")
READS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
WRITES = ("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")


def nodes_in_order(outputs: Iterable[Variable], stop: Container[Variable] = ()) -> list[Node]:
    """The nodes that compute ``outputs`` from ``stop`` and the roots, each after those it needs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(variable, False) for variable in reversed(list(outputs))]
    while stack:
        variable, expanded = stack.pop()
        node = variable.owner
        if expanded:
            order.append(node)
        elif node is not None and node not in seen and variable not in stop:
            seen.add(node)
            stack.append((variable, True))
            stack.extend((argument, False) for argument in reversed(node.inputs))
    return order


def roots(outputs: Sequence[Variable], stop: Container[Variable] = ()) -> list[Variable]:
    """The free and shared variables that ``outputs`` depend on, other than through ``stop``."""
    used = [argument for node in nodes_in_order(outputs, stop) for argument in node.inputs]
    return [
        variable
        for variable in dict.fromkeys([*used, *outputs])
        if variable.owner is None and not isinstance(variable, Constant) and variable not in stop
    ]


def inner_graph(op: Any) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of the graph that ``op`` holds, in a form that can be rebuilt."""
    graph = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    return list(graph.inputs), list(graph.outputs)


def held_graph(op: Op) -> tuple[list[Variable], list[Variable]] | None:
    """The same for any op: a scan, an ``OpFromGraph`` or a fence has one, and others have none."""
    if hasattr(op, "fgraph"):
        return inner_graph(op)
    graph = getattr(op, "graph", None)
    return (list(graph.inputs), list(graph.outputs)) if graph is not None and hasattr(graph, "outputs") else None


def passed_in(node: Node) -> dict[int, int]:
    """By the position of a node's input, that of the input of its held graph which gets it, or a row of it."""
    held = held_graph(node.op)
    if held is None:
        return {}
    outer, inner = len(node.inputs), len(held[0])
    if type(node.op).__name__ != "Scan":
        return {position: position for position in range(min(outer, inner))}
    info = node.op.info
    return {1 + n: n for n in range(info.n_seqs)} | {outer - n: inner - n for n in range(1, info.n_non_seqs + 1)}


def index_of(op: Op, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The numpy-style index that a read or a write builds from its operands."""
    template = getattr(op, "idx_list", None)
    if template is None:
        return tuple(operands)
    rest = iter(operands)

    def fill(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(fill(entry.start), fill(entry.stop), fill(entry.step))
        return None if entry is None else next(rest)

    return tuple(map(fill, template))


def is_mask(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", None) == "bool"


def substitute(
    outputs: Sequence[Variable],
    replacements: Mapping[Variable, Variable],
    rewrite: Callable[[Node], Sequence[Variable] | None] | None = None,
) -> list[Variable]:
    """``outputs`` rebuilt with the replacements made. The given graph is left as it is.

    ``rewrite`` sees each node, its inputs already rebuilt, and may return other outputs for it.
    """
    new = dict(replacements)
    # All else is the same graph over other roots. The library would infer the shapes of its fills all over again, each
    # time through all that lies upstream.
    altered = {old for old, other in new.items() if not (_is_free(old) and _is_free(other) and old.type == other.type)}
    for old in nodes_in_order(outputs, replacements):
        arguments = [new.get(argument, argument) for argument in old.inputs]
        is_alike = altered.isdisjoint(old.inputs)
        if all(a is b for a, b in zip(arguments, old.inputs, strict=True)):
            node = old
        elif is_alike:
            node = old.clone()
            node.inputs = arguments
        else:
            node = old.clone_with_new_inputs(arguments, strict=False)
        rewritten = rewrite(node) if rewrite else None
        if rewritten or not is_alike:
            altered.update(old.outputs)
        for before, after in zip(old.outputs, rewritten or node.outputs, strict=True):
            new.setdefault(before, after)
    return [new.get(output, output) for output in outputs]


def _is_free(variable: Variable) -> bool:
    return variable.owner is None and not isinstance(variable, Constant)
