"""A piece of a graph, cut out so that it can be applied to other values and differentiated by itself."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from accel_opt.graph.library import Constant, Node, T, Variable, is_stream, lib, module, op_name
from accel_opt.graph.rewrite import graph_work, stabilize_log_softmax
from accel_opt.graph.walk import nodes_in_order, substitute

NullType = module("graph.null_type").NullType
#: The variables that traced functions have made. A graph holds a copy of each, and not the variable itself.
made_in_blocks: "weakref.WeakSet[Variable]" = weakref.WeakSet()


def is_float(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


def is_null(gradient: Variable | None) -> bool:
    """Whether this is the library's stand-in for a gradient that is undefined."""
    return gradient is not None and isinstance(gradient.type, NullType)


def age_rank(variable: Variable) -> int:
    """Both libraries number their variables as they make them."""
    return int(variable.auto_name.removeprefix("auto_"))


@dataclasses.dataclass(frozen=True, eq=False)
class Subgraph:
    """A function, as a graph whose only roots are ``inputs`` and constants. Calling it makes a copy in line."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]

    def __call__(self, *values: Variable) -> list[Variable]:
        return substitute(self.outputs, dict(zip(self.inputs, self.fitted(values), strict=True)), _renew)

    def fitted(self, values: Sequence[Variable]) -> list[Variable]:
        return [mine.type.filter_variable(value) for mine, value in zip(self.inputs, values, strict=True)]

    def structure(self) -> Hashable:
        """Equal for two subgraphs that apply the same ops in the same way."""
        numbers = {variable: number for number, variable in enumerate(self.inputs)}

        def refer(variable: Variable) -> Hashable:
            if not isinstance(variable, Constant):
                return numbers[variable]
            if isinstance(variable.data, np.ndarray | np.generic):
                return variable.type, variable.data.shape, variable.data.tobytes()
            return variable.signature()

        steps = []
        for node in nodes_in_order(self.outputs):
            steps.append((node.op, *map(refer, node.inputs)))
            numbers.update({output: number for number, output in enumerate(node.outputs, len(numbers))})
        return tuple(v.type for v in [*self.inputs, *self.outputs]), tuple(steps), tuple(map(refer, self.outputs))

    def connections(self) -> list[list[bool]]:
        """For each input and each output, whether a gradient passes from the one to the other."""
        sources = {variable: {variable} for variable in self.inputs if is_float(variable)}
        for node in nodes_in_order(self.outputs):
            pattern = node.op.connection_pattern(node) if hasattr(node.op, "connection_pattern") else None
            for column, output in enumerate(node.outputs):
                linked = [v for row, v in enumerate(node.inputs) if pattern is None or pattern[row][column]]
                sources[output] = set().union(*(sources.get(variable, ()) for variable in linked))
        return [[is_float(y) and x in sources.get(y, ()) for y in self.outputs] for x in self.inputs]

    def pull_back(self, values: Sequence[Variable], upstream: Sequence[Variable | None]) -> list[Variable | None]:
        """The gradient for each input at ``values``, given the outputs'. None stands for a disconnected one."""
        stand_ins = [None if gradient is None else gradient.type() for gradient in upstream]
        # A known gradient hides whatever else flows into its variable, and one output may feed another.
        outputs = [output.copy() for output in stabilize_log_softmax(self.outputs)]
        known = {y: gradient for y, gradient in zip(outputs, stand_ins, strict=True) if gradient is not None}
        found = _gradients(known, list(filter(is_float, self.inputs))) if known else {}
        real = {x: gradient for x, gradient in found.items() if gradient is not None and not is_null(gradient)}
        actual = zip([*self.inputs, *stand_ins], [*self.fitted(values), *upstream], strict=True)
        applied = substitute(list(real.values()), {mine: value for mine, value in actual if mine is not None}, _renew)
        found.update(zip(real, applied, strict=True))
        return [found.get(x) for x in self.inputs]


def _renew(node: Node) -> Sequence[Variable] | None:
    """Copy the nodes that no substitution reaches as well, so that ``trace`` sees the whole copy as new."""
    return node.clone().outputs if all(isinstance(argument, Constant) for argument in node.inputs) else None


def _gradients(known: dict[Variable, Variable], inputs: list[Variable]) -> dict[Variable, Variable | None]:
    options = {"disconnected_inputs": "ignore", "return_disconnected": "none", "null_gradients": "return"}
    try:
        with graph_work(list(known)):
            return dict(zip(inputs, lib.grad(None, inputs, known_grads=dict(known), **options), strict=True))
    except NotImplementedError as error:
        # An op without a gradient is a fault only if the caller wants one of the inputs behind it.
        if len(inputs) == 1:
            return {inputs[0]: NullType(f"An op has no gradient: {error}")()}
        return {x: _gradients(known, [x])[x] for x in inputs}


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One call of a Python function. ``graph`` takes the arguments and then ``captured``."""

    graph: Subgraph
    #: What the function used without being given it: parameters, random generators, other variables.
    captured: list[Variable]
    #: What the call returned, as an ordinary graph.
    outputs: list[Variable]
    #: The generators that the call made for its draws, in that order.
    generators: list[Variable]


def trace(function: Callable[..., Sequence[Variable]], arguments: Sequence[Variable]) -> Trace:
    """Call ``function`` once, and cut out the nodes that it made.

    It is called on the real arguments and not on stand-ins, so that whatever else it leaves behind, such as
    the update of a random stream, is a valid graph.
    """
    views = [argument.copy() for argument in arguments]  # Distinct, even if the function also captures one.
    start = age_rank(T.scalar())
    outputs = list(function(*views))

    class Boundary:
        def __contains__(self, variable: Any) -> bool:
            return variable.owner is None or age_rank(variable) < start

    nodes = nodes_in_order(outputs, boundary := Boundary())
    made_in_blocks.update(output for node in nodes for output in node.outputs)
    used = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *outputs])
    captured = [v for v in used if v in boundary and not isinstance(v, Constant) and v not in views]
    fresh = {view: view.type(name=f"argument {number}") for number, view in enumerate(views)}
    fresh |= {variable: variable.type(name=f"captured value {number}") for number, variable in enumerate(captured)}
    graph = Subgraph(list(fresh.values()), substitute(outputs, fresh))
    generators = sorted((v for v in captured if is_stream(v) and age_rank(v) > start), key=age_rank)
    return Trace(graph, captured, outputs, generators)


def require_repeatable(graph: Subgraph, role: str) -> None:
    """Refuse what would not do the same when it runs a second time, in the backward pass."""
    for node in nodes_in_order(graph.outputs):
        name = op_name(node.outputs[0])
        if name in ("Emit", "Fetch"):
            raise ValueError(f"{role} uses a channel, but runs again in the backward pass. Send and receive outside.")
        if name == "Scan" and any(map(is_stream, node.inputs)):
            raise ValueError(
                f"{role} draws inside a scan's step, which cannot be replayed. Draw before the scan, and pass the "
                "noise as a sequence."
            )
