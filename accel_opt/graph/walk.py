"""Traversal and substitution, without recursion and alike on both libraries."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from accel_opt.graph.library import Constant, Node, Variable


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


def substitute(
    outputs: Sequence[Variable],
    replacements: Mapping[Variable, Variable],
    rewrite: Callable[[Node], Sequence[Variable] | None] | None = None,
) -> list[Variable]:
    """``outputs`` rebuilt with the replacements made. The given graph is left as it is.

    ``rewrite`` sees each node, its inputs already rebuilt, and may return other outputs for it.
    """
    new = dict(replacements)
    for old in nodes_in_order(outputs, replacements):
        arguments = [new.get(argument, argument) for argument in old.inputs]
        unchanged = all(a is b for a, b in zip(arguments, old.inputs, strict=True))
        node = old if unchanged else old.clone_with_new_inputs(arguments, strict=False)
        results = (rewrite(node) if rewrite else None) or node.outputs
        for before, after in zip(old.outputs, results, strict=True):
            new.setdefault(before, after)
    return [new.get(output, output) for output in outputs]
