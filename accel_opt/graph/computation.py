"""A graph with its givens, updates and shared variables resolved: a pure function of its state."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from accel_opt.graph.feed import Feed, label
from accel_opt.graph.library import (
    T,
    Variable,
    is_shared,
    is_stream,
    is_variable,
    op_name,
    require_variable,
)
from accel_opt.graph.lowering import CONVOLUTIONS, Lowered, LoweringError, Precision, Static
from accel_opt.graph.residency import Container, wide_types
from accel_opt.graph.rules.indexing import index_limits
from accel_opt.graph.rules.random import unrelated_key
from accel_opt.graph.walk import inner_graph, nodes_in_order, roots, substitute

Pairs: TypeAlias = Mapping[Variable, Any] | Iterable[tuple[Variable, Any]] | None
#: The values of shared variables, by the number of their container.
Scope: TypeAlias = dict[int, Any]


def as_mapping(pairs: Pairs, role: str) -> dict[Variable, Variable]:
    """Updates or givens as a dict, with each value of its key's type."""
    mapping: dict[Variable, Variable] = {}
    for key, value in pairs.items() if isinstance(pairs, Mapping) else pairs or ():
        require_variable(key, f"Each key of {role}")
        if key in mapping:
            raise ValueError(f"{role} has two entries for {key}.")
        if not is_stream(key):
            value = value if is_variable(value) else T.as_tensor_variable(np.asarray(value, key.dtype))
            # `w - 0.1 * g` is float64 under the default flags, and is meant for a float32 `w` all the same.
            if np.can_cast(value.dtype, key.dtype, "same_kind"):
                value = value.astype(key.dtype)
        try:
            mapping[key] = key.type.filter_variable(value, allow_convert=True)
        except TypeError as error:
            raise TypeError(f"In {role}, {key} is {key.type} but its value is {value.type}.") from error
    return mapping


def check_inputs(inputs: Iterable[Variable]) -> list[Variable]:
    if is_variable(inputs):
        raise TypeError("inputs must be a list of variables, even if there is only one.")
    checked: list[Variable] = []
    for position, variable in enumerate(inputs):
        require_variable(variable, f"input {position}")
        if is_shared(variable):
            raise TypeError(f"{label(variable, position)} is a shared variable. Leave it out, or use givens.")
        if any(variable is earlier for earlier in checked):
            raise ValueError(f"{label(variable, position)} is listed twice.")
        checked.append(variable)
    return checked


def _holds(outputs: Sequence[Variable], ops: Sequence[str]) -> bool:
    return any(
        op_name(node.outputs[0]) in ops or (hasattr(node.op, "fgraph") and _holds(inner_graph(node.op)[1], ops))
        for node in nodes_in_order(outputs)
    )


class Computation:
    """``(arrays, scope) -> (outputs, changes to the scope)``, for JAX to trace.

    ``arrays`` has a value for each input and then for each of ``bound``: variables, shared or not, that
    the caller supplies itself. Every other shared variable is looked up in the scope.

    A scan hands the updates of its random streams to whoever made it. ``advance_scans`` is for callers that
    cannot be given those: it moves the streams on all the same, so that each call draws afresh.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        *,
        updates: Pairs = None,
        givens: Pairs = None,
        bound: Sequence[Variable] = (),
        precision: Precision = Precision(),  # noqa: B008  (frozen)
        advance_scans: bool = False,
    ) -> None:
        replacements, changes = as_mapping(givens, "givens"), as_mapping(updates, "updates")
        for variable in changes:
            if not is_shared(variable):
                raise TypeError(f"Only shared variables can be updated, and {variable} is not one.")
        arguments = [*inputs, *bound]
        while True:  # A default update may bring in further shared variables.
            results = substitute([*outputs, *changes.values()], replacements)
            free = roots(results, set(arguments))
            pending = {
                variable: variable.default_update
                for variable in filter(is_shared, free)
                if variable.default_update is not None and variable not in changes
            }
            if not pending:
                break
            changes.update(as_mapping(pending, "default updates"))
        if missing := [str(variable) for variable in free if not is_shared(variable)]:
            raise ValueError(f"The graph needs {', '.join(missing)}: add it to the inputs or the givens.")

        scans = [node for node in nodes_in_order(results) if advance_scans and op_name(node.outputs[0]) == "Scan"]
        stuck = [v for v in free if is_stream(v) and v not in changes and any(v in scan.inputs for scan in scans)]

        # Clones of a shared variable have one container between them, and so one value.
        supplied = {Container.of(variable): variable for variable in bound if is_shared(variable)}
        clones = {v: supplied[Container.of(v)] for v in free if Container.of(v) in supplied}
        shared = [variable for variable in free if variable not in clones]
        names = [label(variable, position) for position, variable in enumerate(inputs)]
        names += [repr(variable.name or "a shared variable") for variable in [*bound, *shared]]
        named = {v: v.type(name=name) for v, name in zip([*arguments, *shared], names, strict=True)}
        results = substitute(results, named | {clone: named[source] for clone, source in clones.items()})

        self._lowered = Lowered(list(named.values()), results, precision)
        self._n_inputs, self._n_outputs = len(inputs), len(outputs)
        self.reads = [Container.of(variable) for variable in shared]
        self._updated, self._advanced = list(map(Container.of, changes)), list(map(Container.of, stuck))
        self.writes = self._updated + self._advanced
        self.streams = {Container.of(variable) for variable in [*shared, *changes] if is_stream(variable)}
        static = self._check_static_inputs()
        self.static = {container for position, container in enumerate(self.reads, len(arguments)) if position in static}
        self.feed = Feed(inputs, precision, static)

    @property
    def calls_python(self) -> bool:
        """Whether the graph holds a channel's op, which JAX cannot run in a function that spans devices."""
        return _holds(self._lowered.outputs, ("Emit", "Fetch"))

    @property
    def convolves(self) -> bool:
        return _holds(self._lowered.outputs, CONVOLUTIONS)

    def _check_static_inputs(self) -> set[int]:
        for position, user in self._lowered.static_inputs.items():
            root = self._lowered.inputs[position]
            if is_stream(root) or root.ndim or np.dtype(root.dtype).kind not in "iu":
                raise LoweringError(
                    f"{op_name(user.outputs[0])} cannot be lowered here: the shape of its result depends on the "
                    f"values in {root}, and XLA needs it to follow from shapes, constants and integer scalars. "
                    "For a mask, use T.switch."
                )
        return set(self._lowered.static_inputs)

    def __call__(self, arrays: Sequence[Any], scope: Scope) -> tuple[list[Any], Scope]:
        with warnings.catch_warnings():
            # Within a user's 32-bit code, the graph's 64-bit values are meant to be narrowed.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            results = self._lowered(*arrays, *(scope[container.number] for container in self.reads))
        changes = {
            container.number: value
            if container in self.streams
            else value.astype(jax.dtypes.canonicalize_dtype(container.type.dtype))
            for container, value in zip(self._updated, results[self._n_outputs :], strict=True)
        }
        changes |= {container.number: unrelated_key(scope[container.number]) for container in self._advanced}
        return results[: self._n_outputs], changes

    def dry_run(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[int, int], bool]:
        """Check shapes without computing anything.

        Returns the outputs' shapes and dtypes; for each input that serves as an index, the length of the axis
        that it indexes; and whether a first axis is broadcast that was not declared to have length 1.
        """
        positions = {root: position for position, root in enumerate(self._lowered.inputs[: self._n_inputs])}
        limits: dict[int, int] = {}

        stretched = False

        def watch(node: Any, given: list[Any]) -> None:
            nonlocal stretched
            indices = list(index_limits(node, given))
            paired = node.inputs if isinstance(node.op, T.elemwise.Elemwise) else [index for index, _ in indices]
            shapes = {v: np.shape(value) for v, value in zip(node.inputs, given, strict=True) if v in paired}
            rows = {shape[0] for v, shape in shapes.items() if shape and not v.type.broadcastable[0]}
            stretched |= 1 in rows and len(rows) > 1
            for index, length in indices:
                while op_name(index) in ("Cast", "DimShuffle", "Reshape", "ScalarFromTensor"):
                    index = index.owner.inputs[0]
                if index in positions:
                    limits[positions[index]] = min(length, limits.get(positions[index], length))

        with wide_types():
            results = jax.eval_shape(
                lambda *values: self._lowered(*values, watch=watch), *arrays, *map(self._outline, self.reads)
            )
        return results[: self._n_outputs], limits, stretched

    def _outline(self, container: Container) -> Any:
        if container in self.static:
            return Static(int(container.value))
        if container in self.streams:
            return jax.ShapeDtypeStruct((2,), np.uint32)
        return jax.ShapeDtypeStruct(
            container.shape if container.block else np.shape(container.peek()), container.type.dtype
        )
