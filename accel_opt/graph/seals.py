"""Seals, which keep the library's rewrites from looking through a variable."""

import collections
from collections.abc import Collection, Sequence

import numpy as np

from accel_opt.graph.library import Apply, Node, Op, T, Variable, op_name
from accel_opt.graph.walk import nodes_in_order, substitute

_DIVISIONS = ("TrueDiv", "TrueDivide", "Reciprocal")
_CHAINS = {**dict.fromkeys(["Mul", *_DIVISIONS], "product"), **dict.fromkeys(["Add", "Sub"], "sum")}
# The rewrites move these out of a chain, or take them into it.
_TRANSPARENT = ("Neg", "DimShuffle", "Second")
_MOST_TERMS, _MOST_SHARED_TERMS = 64, 8


class Sealed(Op):
    """The identity."""

    __props__ = ()

    def make_node(self, x: Variable) -> Node:
        return Apply(self, [x], [x.type()])

    def perform(self, node: Node, inputs: Sequence[np.ndarray], outputs: list[list[np.ndarray]]) -> None:
        outputs[0][0] = inputs[0]


def with_seals(outputs: Sequence[Variable], variables: Collection[Variable]) -> list[Variable]:
    originals = iter(nodes_in_order(outputs))  # They are rebuilt in this order.

    def seal(node: Node) -> list[Variable]:
        pairs = zip(next(originals).outputs, node.outputs, strict=True)
        return [Sealed()(new) if old in variables else new for old, new in pairs]

    return substitute(outputs, {}, seal) if variables else list(outputs)


def with_short_chains(outputs: Sequence[Variable]) -> list[Variable]:
    """The graph with its long products and sums cut into pieces.

    The library lists all terms of one at each of its links, and then tries them in pairs. For the gradient through
    40 elementwise layers that takes minutes. A quotient is cut as late as a link that has one user, since a later
    factor may cancel a divisor that can be 0.
    """
    nodes = nodes_in_order(outputs)
    users = collections.Counter(argument for node in nodes for argument in node.inputs)
    chains: dict[Variable, tuple[str, int]] = {}
    cuts = set()
    for node in nodes:
        result = node.outputs[0]
        name = op_name(result) or ""
        if name in _TRANSPARENT and node.inputs[-1] in chains:
            chains[result] = chains[node.inputs[-1]]
        elif (kind := _CHAINS.get(name)) and isinstance(result.type, T.TensorType):
            terms = sum(count if own == kind else 1 for own, count in (chains.get(v, (kind, 1)) for v in node.inputs))
            if terms > (_MOST_SHARED_TERMS if users[result] > 1 and name not in _DIVISIONS else _MOST_TERMS):
                cuts.add(result)
            else:
                chains[result] = kind, terms
    return with_seals(outputs, cuts)
