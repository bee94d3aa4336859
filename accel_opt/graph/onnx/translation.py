"""Walks a graph, and writes each node by the rule for its op.

Whatever follows from constants and known lengths is computed by numpy instead, as in ``lowering``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from accel_opt.graph.library import Constant, Node, Variable, is_shared, is_stream, op_name
from accel_opt.graph.lowering import fold
from accel_opt.graph.masks import with_fixed_shapes
from accel_opt.graph.onnx.builder import Builder, ExportError, Shape, Value
from accel_opt.graph.rewrite import simplify
from accel_opt.graph.seals import with_short_chains
from accel_opt.graph.walk import held_graph, nodes_in_order, roots

#: ``rule(builder, node, *arguments)`` gives a value or a list of them, which are then cast to the node's dtypes. For
#: a use of its op that it cannot write, it raises NotImplementedError with words for that use.
Rule: TypeAlias = Callable[..., Any]
_rules: dict[type | str, Rule] = {}


class Port(NamedTuple):
    """An input of a model."""

    variable: Variable
    #: None for the batch axis.
    shape: Shape


def writes(*ops: type | str) -> Callable[[Rule], Rule]:
    """Register a rule. The libraries' ops go by name, as their modules vary by version."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(ops, rule))
        return rule

    return register


def to_model(inputs: Mapping[str, Port], outputs: Mapping[str, Variable], *, name: str = "graph") -> Any:
    """An ``onnx.ModelProto`` with these inputs and outputs, by name. It holds the shared variables' present values.

    Updates and assertions are left out.

    Raises:
        ExportError: If an op cannot be written, or the model is too large for a file.
        ImportError: If the package onnx is missing.
    """
    if twice := inputs.keys() & outputs.keys():
        raise ExportError(f"{min(twice)!r} names both an input and an output.")
    builder = Builder([*inputs, *outputs])
    given = [Value(label, np.dtype(port.variable.dtype), port.shape) for label, port in inputs.items()]
    values = {port.variable: value for port, value in zip(inputs.values(), given, strict=True)}
    for root in roots(list(outputs.values()), set(values)):
        if is_stream(root):
            draw = next(node for node in nodes_in_order(outputs.values()) if root in node.inputs)
            raise ExportError(
                f"The op {op_name(draw.outputs[-1])} draws random numbers, and cannot be written as ONNX. "
                "Leave the draw out, or take its noise as an input."
            )
        if not is_shared(root):
            raise ExportError(f"The graph needs {root}, which is not among the model's inputs.")
        values[root] = builder.parameter(np.asarray(root.get_value(borrow=True)), root.name or "parameter")
    results = as_function(builder, list(values), list(outputs.values()))(*values.values())
    return builder.model(name, given, dict(zip(outputs, results, strict=True)))


def as_function(builder: Builder, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable[..., list[Any]]:
    """Each call writes a copy of the graph. It has the compiler's rewrites, on which its stability may depend."""
    inputs, rewritten = simplify(inputs, with_short_chains(with_fixed_shapes(outputs)))
    outputs = rewritten[: len(outputs)]
    nodes = nodes_in_order(outputs)

    def write(*arguments: Any) -> list[Any]:
        values = dict(zip(inputs, arguments, strict=True))

        def value_of(variable: Variable) -> Any:
            if isinstance(variable, Constant) and variable not in values:
                values[variable] = _constant(builder, variable, variable.data)
            return values[variable]

        for node in nodes:
            values.update(zip(node.outputs, _write(builder, node, list(map(value_of, node.inputs))), strict=True))
        return list(map(value_of, outputs))

    return write


def _constant(builder: Builder, variable: Variable, contents: Any) -> Any:
    """None and slices stay as they are."""
    return builder.constant(contents, variable.type.dtype) if hasattr(variable.type, "dtype") else contents


def _write(builder: Builder, node: Node, given: list[Any]) -> list[Any]:
    held = held_graph(node.op)
    try:
        if held is None and all(isinstance(value, Value) and value.known is not None for value in given):
            results = fold(node, [value.known for value in given])
            return [_constant(builder, *pair) for pair in zip(node.outputs, results, strict=True)]
        results = rule_for(node.op)(builder, node, *given)
        pairs = zip(node.outputs, results if isinstance(results, list) else [results], strict=True)
        return [builder.cast(value, y.type.dtype) if isinstance(value, Value) else value for y, value in pairs]
    except NotImplementedError as error:
        op = f"{op_name(node.outputs[0])} ({node.op})"
        raise ExportError(
            f"The op {op} cannot be written as ONNX{f' {error}' if str(error) else ''}. Build that part of the graph "
            "from other ops."
        ) from error


def rule_for(op: Any) -> Rule:
    """That of the op's most specific class."""
    for cls in type(op).__mro__:
        from_library = cls.__module__.startswith(("aesara.", "pytensor."))
        if rule := _rules.get(cls) or (_rules.get(cls.__name__) if from_library else None):
            return rule
    raise NotImplementedError


def require_known(value: Value, what: str) -> np.ndarray:
    if value.known is None:
        raise NotImplementedError(f"unless {what} follows from constants and fixed lengths")
    return value.known
