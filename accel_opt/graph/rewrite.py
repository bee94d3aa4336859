"""Gradients, and the rewrites on either side of them.

The library's rewrites strip ``disconnected_grad`` and its kin, so a graph that has been through
``simplify`` must never be differentiated. Only ``stabilize_log_softmax`` runs before ``grad``.
"""

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from accel_opt.graph.library import Node, T, Variable, lib, log_softmax, module, op_name
from accel_opt.graph.walk import inner_graph, substitute

# Ops that only pick or move elements of their first input, so that log commutes with them.
_SELECTIONS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "DimShuffle", "Reshape", "Unbroadcast")

_LEFT_TO_XLA = ("BlasOpt", "ShapeOpt", "cxx_only", "fusion", "inplace", "scan")
# Aesara's nnet module fuses softmax into ops that exist for its C back end alone.
_NNET_FUSIONS = (
    "local_softmax_with_bias",
    "local_advanced_indexing_crossentropy_onehot",
    "local_advanced_indexing_crossentropy_onehot_grad",
)
# Where the last specializing rewrite stands in the library's sequence.
_LAST_POSITION = 2.05

#: Each changes the library's ``FunctionGraph`` before any rewrite. It is also given ``simplify``'s ``derived``.
preparations: list[Callable[[Any, Collection[int]], None]] = []


def gradients(loss: Variable, parameters: Sequence[Variable]) -> list[Variable]:
    """The gradient of ``loss`` for each parameter; zero for one that the loss does not reach."""
    (loss,) = stabilize_log_softmax([loss])
    with lib.config.change_flags(cxx=""):
        return list(lib.grad(loss, list(parameters), disconnected_inputs="ignore", return_disconnected="zero"))


def stabilize_log_softmax(outputs: Sequence[Variable]) -> list[Variable]:
    """Replace ``log(softmax(x))`` and ``log(softmax(x)[...])`` with ``log_softmax``, inside scans too."""
    return substitute(outputs, {}, _stabilize_node)


def _stabilize_node(node: Node) -> Sequence[Variable] | None:
    name = op_name(node.outputs[0])
    if name == "Log":
        logarithm = _log_of_probabilities(node.inputs[0])
        return None if logarithm is None else [logarithm]
    if name == "CrossentropyCategorical1Hot":
        probabilities, labels = node.inputs
        return stabilize_log_softmax([-T.log(probabilities[T.arange(labels.shape[0]), labels])])
    if name == "Scan":
        op = node.op
        inputs, outputs = inner_graph(op)
        stable = stabilize_log_softmax(outputs)
        if any(new is not old for new, old in zip(stable, outputs, strict=True)):
            scan = type(op)(inputs, stable, op.info, truncate_gradient=op.truncate_gradient)
            return scan.make_node(*node.inputs).outputs
    return None


def _log_of_probabilities(variable: Variable) -> Variable | None:
    name, node = op_name(variable), variable.owner
    if name == "Softmax":
        return log_softmax(node.inputs[0], axis=node.op.axis)
    if name in _SELECTIONS and (source := _log_of_probabilities(node.inputs[0])) is not None:
        return node.op(source, *node.inputs[1:])
    if name == "Fence" and (inner := _log_of_probabilities(node.op.graph.outputs[variable.index])) is not None:
        return node.op.with_outputs([inner])(*node.inputs)
    return None


def source_of(variable: Variable) -> Variable:
    """The variable of which this one is a cast, a slice or a rearrangement."""
    while op_name(variable) in (*_SELECTIONS, "Cast", "SpecifyShape"):
        variable = variable.owner.inputs[0]
    return variable


def simplify(
    inputs: Sequence[Variable], outputs: Sequence[Variable], derived: Collection[int] = ()
) -> tuple[list[Variable], list[Variable]]:
    """A copy of the graph after the library's canonical, stabilizing and specializing rewrites.

    ``derived`` has the positions of the outputs that are gradients of the others.
    """
    fresh = {variable: variable.type(name=variable.name) for variable in inputs}
    outputs = substitute(outputs, fresh, _stabilize_node)
    graph = module("graph.fg").FunctionGraph(list(fresh.values()), outputs, clone=True)
    for prepare in preparations:
        prepare(graph, derived)
    # Folding constants would otherwise start a C compiler, and take its lock.
    with lib.config.change_flags(cxx=""):
        _rewriter("aesara.tensor.nnet" in sys.modules).rewrite(graph)
    return list(graph.inputs), list(graph.outputs)


@functools.cache
def _rewriter(with_nnet: bool) -> Any:
    # Excluding a name reserves it, and nnet would then fail to import: so only once it has been imported.
    excluded = _LEFT_TO_XLA + _NNET_FUSIONS * with_nnet
    query = module("graph.rewriting.db").RewriteDatabaseQuery(
        include=["fast_run"], exclude=excluded, position_cutoff=_LAST_POSITION
    )
    return module("compile.mode").optdb.query(query)
