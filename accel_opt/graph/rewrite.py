"""Gradients, and the rewrites on either side of them.

The library's rewrites strip ``disconnected_grad`` and its kin, so a graph that has been through
``simplify`` must never be differentiated. Only ``stabilize_log_softmax`` runs before ``grad``.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from accel_opt.graph.library import IS_AESARA, Node, T, Variable, lib, log_softmax, module, op_name
from accel_opt.graph.walk import inner_graph, nodes_in_order, roots, substitute

Logs: TypeAlias = Mapping[Variable, Variable]

# Ops that only pick or move elements of their first input, so that log commutes with them.
_SELECTIONS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "DimShuffle", "Reshape", "Unbroadcast")

_LEFT_TO_XLA = ("BlasOpt", "ShapeOpt", "cxx_only", "fusion", "inplace", "scan")
# They merge two slices into one whose bounds take dozens of nodes, and many times that for three.
_SLICE_MERGERS = ("local_subtensor_merge", "local_subtensor_merge_slice", "local_subtensor_merge_integer")
# Aesara's nnet module fuses softmax into ops that exist for its C back end alone.
_NNET_FUSIONS = (
    "local_softmax_with_bias",
    "local_advanced_indexing_crossentropy_onehot",
    "local_advanced_indexing_crossentropy_onehot_grad",
)
# Aesara's build their result in the shape of the node that they replace, which so stays and is replaced without end.
_CIRCLING = ("local_pow_canonicalize", "local_zero_div") if IS_AESARA else ()
# Rewrites that settle replace the result of a replacement a few dozen times at most.
_MOST_GENERATIONS = 100
# Where the last specializing rewrite stands in the library's sequence.
_LAST_POSITION = 2.05

#: Each changes the library's ``FunctionGraph`` before any rewrite. It is also given ``simplify``'s ``derived``.
preparations: list[Callable[[Any, Collection[int]], None]] = []


@contextlib.contextmanager
def graph_work(outputs: Sequence[Variable]) -> Iterator[None]:
    """A scope for the library to differentiate or rewrite this graph in.

    It would otherwise start a C compiler to fold constants, spend a quarter of its time on recording where each new
    variable was made, and run out of stack on a deep graph.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * len(nodes_in_order(outputs)))
    try:
        with lib.config.change_flags(cxx="", traceback__limit=0):
            yield
    finally:
        sys.setrecursionlimit(limit)


def gradients(loss: Variable, parameters: Sequence[Variable]) -> list[Variable]:
    """The gradient of ``loss`` for each parameter; zero for one that the loss does not reach."""
    (loss,) = stabilize_log_softmax([loss])
    with graph_work([loss]):
        return list(lib.grad(loss, list(parameters), disconnected_inputs="ignore", return_disconnected="zero"))


def stabilize_log_softmax(outputs: Sequence[Variable], logs: Logs | None = None) -> list[Variable]:
    """Replace ``log(softmax(x))`` and ``log(softmax(x)[...])`` with ``log_softmax``, inside scans too.

    ``logs`` has the logarithms of inputs that are such probabilities.
    """
    return substitute(outputs, {}, functools.partial(_stabilize_node, logs=logs or {}))


def _stabilize_node(node: Node, logs: Logs) -> Sequence[Variable] | None:
    name = op_name(node.outputs[0])
    if name == "Log":
        logarithm = _log_of_probabilities(node.inputs[0], logs)
        return None if logarithm is None else [logarithm]
    if name == "CrossentropyCategorical1Hot":
        probabilities, labels = node.inputs
        return stabilize_log_softmax([-T.log(probabilities[T.arange(labels.shape[0]), labels])], logs)
    if name == "Scan":
        op = node.op
        inputs, outputs = inner_graph(op)
        stable = stabilize_log_softmax(outputs)
        if any(new is not old for new, old in zip(stable, outputs, strict=True)):
            scan = type(op)(inputs, stable, op.info, truncate_gradient=op.truncate_gradient, name=op.name)
            return scan.make_node(*node.inputs).outputs
    if name == "Fence":
        return _with_logs_passed_in(node, logs)
    return None


def _with_logs_passed_in(node: Node, logs: Logs) -> Sequence[Variable] | None:
    """For a fence that takes the log of probabilities from before it."""
    graph = node.op.graph
    found = zip(graph.inputs, (_log_of_probabilities(argument, logs) for argument in node.inputs), strict=True)
    outer = {inner: logarithm for inner, logarithm in found if logarithm is not None}
    stand_ins = {inner: inner.type() for inner in outer}
    outputs = stabilize_log_softmax(graph.outputs, stand_ins) if outer else []
    free = roots(outputs)
    if not (used := [inner for inner in outer if stand_ins[inner] in free]):
        return None
    fence = node.op.with_outputs(outputs, [stand_ins[inner] for inner in used])
    return fence.make_node(*node.inputs, *(outer[inner] for inner in used)).outputs


def _log_of_probabilities(variable: Variable, logs: Logs) -> Variable | None:
    name, node = op_name(variable), variable.owner
    if name == "Softmax":
        return log_softmax(node.inputs[0], axis=node.op.axis)
    if name in _SELECTIONS and (source := _log_of_probabilities(node.inputs[0], logs)) is not None:
        return node.op(source, *node.inputs[1:])
    if name == "Fence" and (inner := _log_of_probabilities(node.op.graph.outputs[variable.index], {})) is not None:
        return node.op.with_outputs([inner])(*node.inputs)
    return logs.get(variable)


def source_of(variable: Variable) -> Variable:
    """The variable of which this one is a cast, a slice or a rearrangement."""
    while op_name(variable) in (*_SELECTIONS, "Cast", "SpecifyShape"):
        variable = variable.owner.inputs[0]
    return variable


def simplify(
    inputs: Sequence[Variable], outputs: Sequence[Variable], derived: Collection[int] = ()
) -> tuple[list[Variable], list[Variable]]:
    """A copy of the graph after the library's canonical, stabilizing and specializing rewrites.

    ``derived`` has the positions of the outputs that are gradients of the others. After the outputs come the
    values of which the graph takes only the shape, so that operands which do not fit are still found.
    """
    fresh = {variable: variable.type(name=variable.name) for variable in inputs}
    outputs = substitute(outputs, fresh, functools.partial(_stabilize_node, logs={}))
    excluded = frozenset(_LEFT_TO_XLA + _SLICE_MERGERS + _CIRCLING)
    if "aesara.tensor.nnet" in sys.modules:  # Excluding a name reserves it, and nnet would then fail to import.
        excluded |= set(_NNET_FUSIONS)
    while True:
        graph = module("graph.fg").FunctionGraph(list(fresh.values()), outputs, clone=True)
        for prepare in preparations:
            prepare(graph, derived)
        for variable in _models(graph.outputs):
            graph.add_output(variable)
        graph.attach_feature(_Watch())
        try:
            with graph_work(graph.outputs):
                _rewriter(excluded).rewrite(graph)
        except _Circling as circling:
            if circling.rewrite not in excluded:  # If its name does not exclude it, the graph is right as it stands.
                excluded |= {circling.rewrite}
                continue
        return list(graph.inputs), list(graph.outputs)


def _models(outputs: Sequence[Variable]) -> list[Variable]:
    """What serves only as the model of an array filled with one value, as the loss does in its gradient."""
    needed, models = set(outputs), []
    for node in reversed(nodes_in_order(outputs)):
        if needed.isdisjoint(node.outputs):
            models += node.outputs
        name = op_name(node.outputs[0])
        needed.update(node.inputs[1:] if name == "Second" else node.inputs)
    return [variable for variable in models if isinstance(variable.type, T.TensorType)]


@functools.cache
def _rewriter(excluded: frozenset[str]) -> Any:
    query = module("graph.rewriting.db").RewriteDatabaseQuery(
        include=["fast_run"], exclude=sorted(excluded), position_cutoff=_LAST_POSITION
    )
    return module("compile.mode").optdb.query(query)


class _Circling(BaseException):
    """The library logs an ``Exception`` in a rewrite, and goes on."""

    def __init__(self, rewrite: str) -> None:
        self.rewrite = rewrite


class _Watch(module("graph.features").Feature):  # type: ignore[misc]
    """Stops rewrites that go round in a circle. The library looks for that only between passes, and one may not end."""

    def __init__(self) -> None:
        self._generations: dict[Variable, int] = collections.defaultdict(int)
        self._made: list[Variable] = []
        self._last: tuple[Variable, Variable] | None = None
        self._suspects: collections.Counter[str] = collections.Counter()

    def on_import(self, graph: Any, node: Node, reason: object) -> None:
        self._made += node.outputs

    def on_change_input(self, graph: Any, node: Node, i: int, old: Variable, new: Variable, reason: Any = None) -> None:
        if self._last == (old, new):  # One replacement is reported for each user of the variable.
            return
        generation = self._generations[old] + 1
        self._generations.update(dict.fromkeys([old, *self._made], generation))
        self._made, self._last = [], (old, new)
        if 2 * generation > _MOST_GENERATIONS:
            self._suspects[getattr(reason, "name", None) or str(reason)] += 1
        if generation > _MOST_GENERATIONS:
            raise _Circling(self._suspects.most_common(1)[0][0])
