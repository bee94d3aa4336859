"""Ops that keep none of their inner values for the backward pass.

A ``Fence`` computes them again from its inputs. A ``Chain`` does not keep its inputs either: it rebuilds them
from its outputs, one invertible link at a time.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, ClassVar

from accel_opt.graph.library import Apply, Node, Op, T, Variable, lib, module
from accel_opt.graph.subgraph import Subgraph, is_float, is_null, trace

Gradients = list[Variable | None]
_DisconnectedType = module("gradient").DisconnectedType


class _Holder(Op):
    """Computes a subgraph, and leaves the way back to ``backward``."""

    def __init__(self, graph: Subgraph) -> None:
        self.graph = graph

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self, *inputs: Variable) -> Node:
        return Apply(self, self.graph.fitted(inputs), [output.type() for output in self.graph.outputs])

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    @functools.cached_property
    def _evaluate(self) -> Callable[..., Any]:
        mode = module("compile.mode").Mode("py", None)
        return lib.function(list(self.graph.inputs), list(self.graph.outputs), mode=mode, on_unused_input="ignore")

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        for storage, value in zip(outputs, self._evaluate(*inputs), strict=True):
            storage[0] = value

    @functools.cached_property
    def _connections(self) -> list[list[bool]]:
        return self.graph.connections()

    def connection_pattern(self, node: Node) -> list[list[bool]]:
        return self._connections

    def backward(self, inputs: Sequence[Variable], outputs: Sequence[Variable], upstream: Gradients) -> Gradients:
        raise NotImplementedError

    def pullback(self, inputs: Sequence[Variable], outputs: Any, upstream: Sequence[Variable]) -> list[Variable]:
        reached = [not isinstance(gradient.type, _DisconnectedType) for gradient in upstream]
        usable = [g if is_float(g) and is_float(y) else None for g, y in zip(upstream, outputs, strict=True)]
        gradients = []
        for x, gradient, row in zip(inputs, self.backward(inputs, outputs, usable), self._connections, strict=True):
            # The library insists on agreement with the connection pattern.
            if not any(linked and live for linked, live in zip(row, reached, strict=True)):
                gradient = _DisconnectedType()()
            gradients.append(T.zeros_like(x) if gradient is None else gradient)
        return gradients

    if not hasattr(Op, "pullback"):
        L_op = pullback


class Fence(_Holder):
    """Runs as a unit, which XLA neither merges with nor schedules among the ops around it."""

    _made: ClassVar[MutableMapping[Hashable, "Fence"]] = weakref.WeakValueDictionary()

    def __init__(self, graph: Subgraph, *, exact: bool) -> None:
        super().__init__(graph)
        #: Whether it rebuilds values from later ones, for which its products need all their digits.
        self.exact = exact

    @classmethod
    def around(cls, graph: Subgraph, *, exact: bool = False) -> "Fence":
        """The blocks of a deep net differ in their inputs alone. With one op for all, they are lowered once."""
        return cls._made.setdefault((graph.structure(), exact), cls(graph, exact=exact))

    def with_outputs(self, outputs: Sequence[Variable], further_inputs: Sequence[Variable] = ()) -> "Fence":
        return self.around(Subgraph([*self.graph.inputs, *further_inputs], outputs), exact=self.exact)

    def backward(self, inputs: Sequence[Variable], outputs: Sequence[Variable], upstream: Gradients) -> Gradients:
        return _behind_fence(lambda: self.graph.pull_back(inputs, upstream), exact=self.exact)


def fenced(graph: Subgraph, values: Sequence[Variable], *, exact: bool = False) -> list[Variable]:
    """``graph(*values)``, computed by a ``Fence``. An input that is merely handed on goes round it."""
    results = dict(zip(graph.inputs, values, strict=True))
    if computed := [output for output in dict.fromkeys(graph.outputs) if output not in results]:
        node = Fence.around(Subgraph(graph.inputs, computed), exact=exact).make_node(*values)
        results.update(zip(computed, node.outputs, strict=True))
    return [results[output] for output in graph.outputs]


def _behind_fence(build: Callable[[], Gradients], *, exact: bool) -> Gradients:
    """What ``build`` returns, with all the nodes that it makes put into one ``Fence``."""
    results: Gradients = []

    def tensors() -> list[Variable]:
        results.extend(build())
        return [result for result in results if result is not None and not is_null(result)]

    made = trace(tensors, [])
    replaced = dict(zip(made.outputs, fenced(made.graph, made.captured, exact=exact), strict=True))
    return [replaced.get(result, result) for result in results]


@dataclasses.dataclass(frozen=True)
class Link:
    """An invertible step. Each graph takes a state and then the values that it captured, and gives a state."""

    forward: Subgraph
    captured: Sequence[Variable]
    inverse: Subgraph
    inverse_captured: Sequence[Variable]


class Chain(_Holder):
    """Takes a state and then everything that its links captured."""

    def __init__(self, links: Sequence[Link], state: Sequence[Variable], captured: Sequence[Variable]) -> None:
        self._size = len(state)
        place = {variable: position for position, variable in enumerate(captured, self._size)}
        self._links = [
            (link.forward, [place[v] for v in link.captured], link.inverse, [place[v] for v in link.inverse_captured])
            for link in links
        ]
        inputs = [variable.type(name=variable.name) for variable in [*state, *captured]]
        state = inputs[: self._size]
        for forward, places, _, _ in self._links:
            state = fenced(forward, [*state, *(inputs[position] for position in places)])
        super().__init__(Subgraph(inputs, state))

    def backward(self, inputs: Sequence[Variable], outputs: Sequence[Variable], upstream: Gradients) -> Gradients:
        size, state = self._size, list(outputs)
        totals: Gradients = [*upstream, *[None] * (len(inputs) - size)]
        for forward, places, inverse, inverse_places in reversed(self._links):
            touched = [*range(size), *places]
            if undefined := next(filter(is_null, totals[:size]), None):
                for position in touched:
                    totals[position] = undefined
                continue
            undo = functools.partial(inverse, *state, *(inputs[position] for position in inverse_places))
            captured, before = [inputs[position] for position in places], [totals[position] for position in touched]
            results = _behind_fence(functools.partial(_step_back, forward, undo, captured, before), exact=True)
            state = results[:size]
            for position, total in zip(touched, results[size:], strict=True):
                totals[position] = total
        return totals


def _step_back(forward: Subgraph, undo: Callable[[], Any], captured: list[Variable], totals: Gradients) -> Gradients:
    """The state before a link, its gradient, and the running totals of the captured values' gradients.

    The totals are added up here, inside the fence. XLA would do one long sum last, and keep every term until then.
    """
    state = undo()
    size = len(state)
    gradients = forward.pull_back([*state, *captured], totals[:size])
    return [*state, *gradients[:size], *map(_add, totals[size:], gradients[size:])]


def _add(a: Variable | None, b: Variable | None) -> Variable | None:
    if a is None or is_null(b):
        return b
    return a if b is None or is_null(a) else a + b


def chained(links: Sequence[Link], state: Sequence[Variable]) -> list[Variable]:
    """The state after all the links, computed by a ``Chain``.

    Trace each link on the ``fenced`` result of the one before. The library walks all that lies upstream of a draw,
    which then is one node for each link.
    """
    if not links:
        return list(state)
    captured = list(dict.fromkeys(v for link in links for v in [*link.captured, *link.inverse_captured]))
    return list(Chain(links, state, captured).make_node(*state, *captured).outputs)
