"""Ops that hand an array to Python, or take one from it, in the middle of a compiled function.

Each runs once per call of a function whose outputs or updates depend on it, in the order in which the ops
were made, unless only a branch of an ``ifelse`` that is not taken does. No rewrite folds, merges or
drops one.
"""

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from accel_opt.graph import callbacks, rewrite
from accel_opt.graph.checks import Checked
from accel_opt.graph.library import IS_AESARA, Apply, Node, Op, T, Variable, module, op_name
from accel_opt.graph.lowering import (
    LoweringError,
    Precision,
    Rule,
    as_checked,
    lowers,
    only_if,
    register_lowering,
    rule_for,
)
from accel_opt.graph.walk import held_graph, nodes_in_order

#: One way in which a node comes to be needed: the conditions on the way, each with the truth that it must have.
Way = frozenset[tuple[Variable, bool]]

_serial_numbers = itertools.count()
_SCAN = module("scan.basic").scan.__code__


class _Effect(Op):
    """No two are equal, so none is merged with another."""

    def __init__(self, function: Callable[..., Any], dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.function, self.dtype, self.shape, self.number = function, dtype, shape, next(_serial_numbers)
        #: How many scans' steps it was made in. The graph keeps no trace of that.
        self.scan_depth = sum(frame.f_code is _SCAN for frame, _ in traceback.walk_stack(None))

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        raise NotImplementedError("A channel's ops keep their order only under accel_opt.compile_function. Use that.")


class Emit(_Effect):
    """Calls ``function(array)``, and passes its input on. ``check(dtype, shape)`` sees the array's outline first."""

    def __init__(self, function: Callable[..., Any], dtype: np.dtype, shape: tuple[int, ...], check: Any) -> None:
        super().__init__(function, dtype, shape)
        self.check = check

    def make_node(self, x: Variable) -> Node:
        self.check(x.dtype, x.type.shape)
        return Apply(self, [x], [x.type()])

    def pullback(self, inputs: Sequence[Variable], outputs: Any, upstream: Sequence[Variable]) -> list[Variable]:
        return list(upstream)

    if not hasattr(Op, "pullback"):
        L_op = pullback


class Fetch(_Effect):
    """The array that ``function()`` returns."""

    def make_node(self) -> Node:
        return Apply(self, [], [T.TensorType(self.dtype.name, shape=self.shape)()])


class _After(Op):
    """Its last input, once the others have been computed, from left to right."""

    def make_node(self, *inputs: Variable) -> Node:
        return Apply(self, list(inputs), [inputs[-1].type()])

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[-1]


class _If(Op):
    """Runs a node on the other inputs if the first is true."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def make_node(self, *inputs: Variable) -> Node:
        return Apply(self, list(inputs), [output.type() for output in self.node.outputs])

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        raise NotImplementedError("It exists only within the compiler.")


@lowers(Emit, Fetch)
def _effect(node: Node, _: Precision) -> Rule:
    return Rule(functools.partial(_emit if node.inputs else _fetch, node.op), folds=False, has_effect=True)


@lowers(_If)
def _if(node: Node, precision: Precision) -> Rule:
    kept = frozenset(position - 1 for position in precision.kept if position)
    rule = rule_for(node.op.node, dataclasses.replace(precision, kept=kept))

    def run(condition: jax.Array, *given: jax.Array) -> Checked:
        checked = only_if(condition, lambda: as_checked(rule.function(*given)))
        return Checked(given, None) if isinstance(node.op.node.op, Emit) else checked

    static, whole = ([position + 1 for position in positions] for positions in (rule.static, rule.whole))
    return Rule(run, static, folds=False, whole=whole, branches=(range(1, len(node.inputs)), ()), has_effect=True)


def _emit(op: Emit, x: Any) -> Any:
    op.check(op.dtype, x.shape)

    def call(*pieces: jax.Array) -> None:
        op.function(callbacks.from_pieces(pieces, op.dtype).reshape(op.shape))

    io_callback(call, None, *callbacks.to_pieces(jnp.asarray(x, op.dtype)), ordered=True)
    return x


def _fetch(op: Fetch) -> Any:
    return callbacks.fetched(functools.partial(io_callback, ordered=True), op.function, op.dtype, op.shape)


@register_lowering(_After)
def _after(op: _After, *values: Any) -> Any:
    return values[-1]


def _first_effect(node: Node) -> int | None:
    """The number of the node's effect, or of the oldest one in the graph that it holds, as a scan does."""
    if isinstance(node.op, _Effect):
        return node.op.number
    if isinstance(node.op, _If):
        return _first_effect(node.op.node)
    inner = nodes_in_order(held[1]) if (held := held_graph(node.op)) else []
    return min((number for number in map(_first_effect, inner) if number is not None), default=None)


def _ways(outputs: Sequence[Variable]) -> dict[Node, set[Way]]:
    """For each node, the ways in which the outputs come to need it."""
    ways: dict[Node, set[Way]] = {output.owner: {frozenset()} for output in outputs}
    for node in reversed(nodes_in_order(outputs)):
        ways[node] = {way for way in ways[node] if not any(other < way for other in ways[node])}
        for position, argument in enumerate(node.inputs):
            branches = position and op_name(node.outputs[0]) == "IfElse"
            step = {(node.inputs[0], position <= len(node.outputs))} if branches else set()
            ways.setdefault(argument.owner, set()).update(way | step for way in ways[node])
    return ways


def _keep_to_branches(graph: Any, derived: Collection[int]) -> None:
    """XLA computes both branches of an ``ifelse``, so an effect within one gets a condition of its own."""
    effects = [node for node in nodes_in_order(graph.outputs) if _first_effect(node) is not None]
    if not effects:
        return
    ways = _ways(graph.outputs) | _ways([v for position, v in enumerate(graph.outputs) if position not in derived])
    moved: dict[Variable, Variable] = {}
    for node in effects:
        if frozenset() in ways[node]:
            continue
        tests = [[(T.neq if truth else T.eq)(moved.get(c, c), 0) for c, truth in way] for way in ways[node]]
        condition = functools.reduce(T.or_, [functools.reduce(T.and_, way) for way in tests])
        if node in nodes_in_order([condition]):
            raise LoweringError(
                "A channel's op is in a branch of an ifelse whose condition depends on it. Move it out of the branch."
            )
        moved.update(zip(node.outputs, _If(node).make_node(condition, *node.inputs).outputs, strict=True))
        graph.replace_all([(output, moved[output]) for output in node.outputs])


def _anchor(graph: Any, derived: Collection[int]) -> None:
    """Make the first output depend on every effect, oldest first, before a rewrite can find ``0 * x`` to be 0."""
    numbers = {node: n for node in nodes_in_order(graph.outputs) if (n := _first_effect(node)) is not None}
    if numbers:
        anchored = _After()(*(node.outputs[0] for node in sorted(numbers, key=numbers.__getitem__)), graph.outputs[0])
        graph.change_node_input(*(("output", 0) if IS_AESARA else graph.get_output_client(0)), anchored)


rewrite.preparations += [_keep_to_branches, _anchor]
