"""A graph with its givens, updates and shared variables resolved: a pure function of its state."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import miscompiled, widths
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
from accel_opt.graph.lowering import CONVOLUTIONS, Lowered, LoweringError, Precision, Static, cast
from accel_opt.graph.residency import Container, wide_types
from accel_opt.graph.rules.indexing import index_limits
from accel_opt.graph.rules.random import unrelated_key
from accel_opt.graph.updates import Pairs, as_mapping, resolve
from accel_opt.graph.walk import held_graph, inner_graph, nodes_in_order, roots, substitute

#: The values of shared variables, by the number of their container.
Scope: TypeAlias = dict[int, Any]


def check_inputs(inputs: Iterable[Variable]) -> list[Variable]:
    if is_variable(inputs):
        raise TypeError("inputs must be a list of variables, even if there is only one.")
    checked: dict[Variable, None] = {}
    for position, variable in enumerate(inputs):
        require_variable(variable, f"input {position}")
        if is_shared(variable):
            raise TypeError(f"{label(variable, position)} is a shared variable. Leave it out, or use givens.")
        if variable in checked:
            raise ValueError(f"{label(variable, position)} is listed twice.")
        checked[variable] = None
    return list(checked)


def _holds(outputs: Sequence[Variable], ops: Sequence[str]) -> bool:
    return any(
        op_name(node.outputs[0]) in ops or ((held := held_graph(node.op)) and _holds(held[1], ops))
        for node in nodes_in_order(outputs)
    )


def _require_effects_in_place(outputs: Sequence[Variable], depth: int) -> None:
    """The library's scan decides by itself what lies within its loop, and a channel's op would run too often or not."""
    for node in nodes_in_order(outputs):
        made_at = getattr(node.op, "scan_depth", depth)
        if made_at > depth:
            raise LoweringError(
                "A channel's op in a scan's step does not depend on the step, so the library has moved it out of the "
                "loop. Send after the scan, or receive before it an array with a row for each step."
            )
        if made_at < depth:
            raise LoweringError(
                "A scan's step uses the result of a channel's op, and the library has moved the op into the loop. "
                "Pass its result among the scan's non_sequences."
            )
        if op_name(node.outputs[0]) == "Scan":
            _require_effects_in_place(inner_graph(node.op)[1], depth + 1)


class Computation:
    """``(arrays, scope) -> (outputs, changes to the scope, fault)``, for JAX to trace.

    The fault is that of an index out of range or a failed assertion, or None if there can be none. With one, the
    changes hold the old values, but for those of another shape.

    ``arrays`` has a value for each input and then for each of ``bound``: variables, shared or not, that
    the caller supplies itself. Every other shared variable is looked up in the scope.

    ``precision`` demotes only what depends on ``bound``. ``derived`` has the positions of the outputs that are
    gradients of the others.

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
        derived: Collection[int] = (),
        no_default_updates: bool | Collection[Variable] = False,
    ) -> None:
        arguments = [*inputs, *bound]
        replacements, explicit = as_mapping(givens, "givens"), as_mapping(updates, "updates")
        outputs, changes = resolve(set(arguments), outputs, explicit, replacements, no_default_updates)
        results = [*outputs, *changes.values()]
        free = roots(results, set(arguments))
        if missing := [str(variable) for variable in free if not is_shared(variable)]:
            raise ValueError(f"The graph needs {', '.join(missing)}: add it to the inputs or the givens.")

        _require_effects_in_place(results, 0)

        scans = [node for node in nodes_in_order(results) if advance_scans and op_name(node.outputs[0]) == "Scan"]
        in_scans = {argument for scan in scans for argument in scan.inputs}
        stuck = [v for v in free if is_stream(v) and v not in changes and v in in_scans]

        # Clones of a shared variable have one container between them, and so one value.
        supplied = {Container.of(variable): variable for variable in bound if is_shared(variable)}
        clones = {v: supplied[Container.of(v)] for v in free if Container.of(v) in supplied}
        shared = [variable for variable in free if variable not in clones]
        names = [label(variable, position) for position, variable in enumerate(inputs)]
        names += [repr(variable.name or "a shared variable") for variable in [*bound, *shared]]
        named = {v: v.type(name=name) for v, name in zip([*arguments, *shared], names, strict=True)}
        results = substitute(results, named | {clone: named[source] for clone, source in clones.items()})

        self._n_inputs, self._n_outputs = len(inputs), len(outputs)
        self.reads = [Container.of(variable) for variable in shared]
        self._graph, self._precision = (list(named.values()), results), precision
        places = {Container.of(v): position for position, v in enumerate(named) if is_shared(v)}
        replaced = {n: places[c] for n, c in enumerate(map(Container.of, changes), len(outputs)) if c in places}
        kept = frozenset([*range(len(inputs)), *range(len(arguments), len(named))])
        self._places = places
        self._lowered = Lowered(*self._graph, dataclasses.replace(precision, kept=kept), derived, replaced)
        self._updated, self._advanced = list(map(Container.of, changes)), list(map(Container.of, stuck))
        self.writes = self._updated + self._advanced
        self.streams = {Container.of(variable) for variable in [*shared, *changes] if is_stream(variable)}
        static = self._check_static_inputs()
        self.static = {container for position, container in enumerate(self.reads, len(arguments)) if position in static}
        whole = self._lowered.needed_whole()
        dtypes = [v.dtype if n in whole else precision(v.dtype) for n, v in enumerate(inputs)]
        self.feed = Feed(inputs, dtypes, static)

    def cancelled(self, parameters: Collection[Container]) -> tuple[list[int], list[Container]]:
        """The float64 inputs and shared variables whose digits are all needed before they meet the parameters."""
        sources, outputs = self._graph
        others = [sources[position] for container, position in self._places.items() if container in parameters]
        wide = {n: v for n, v in enumerate(sources) if widths.is_float64(v)}
        if not widths.cancels(outputs, wide.values(), others):  # One pass, where there is mostly nothing to find.
            return [], []
        found = [n for n, v in wide.items() if widths.cancels(outputs, [v], others)]
        return [n for n in found if n < self._n_inputs], [c for c, n in self._places.items() if n in found]

    @property
    def calls_python(self) -> bool:
        """Whether the graph holds a channel's op, which JAX cannot run in a function that spans devices."""
        return self._lowered.has_effect

    @property
    def convolves(self) -> bool:
        return _holds(self._lowered.outputs, CONVOLUTIONS)

    @functools.cached_property
    def needs_own_jit(self) -> bool:
        return miscompiled.is_at_risk(self._graph[1])

    def _check_static_inputs(self) -> set[int]:
        for position, user in self._lowered.static_inputs.items():
            root = self._lowered.inputs[position]
            if is_stream(root) or root.ndim or np.dtype(root.dtype).kind not in "iu":
                raise LoweringError(
                    f"{op_name(user.outputs[0])} cannot be lowered here: the shape of its result depends on the "
                    f"values in {root}, and XLA needs it to follow from shapes, constants and integer scalars. "
                    "Reduce what a mask selects, or use T.switch."
                )
        return set(self._lowered.static_inputs)

    def __call__(self, arrays: Sequence[Any], scope: Scope) -> tuple[list[Any], Scope, jax.Array | None]:
        with warnings.catch_warnings():
            # Within a user's 32-bit code, the graph's 64-bit values are meant to be narrowed.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            results, fault = self._lowered(*arrays, *(scope[container.number] for container in self.reads))
        changes = {container.number: unrelated_key(scope[container.number]) for container in self._advanced}
        for position, container in enumerate(self._updated, self._n_outputs):
            value, old = results[position], scope.get(container.number)
            if container not in self.streams:
                value = value.astype(jax.dtypes.canonicalize_dtype(container.type.dtype))
                if fault is not None and position not in self._lowered.guarded and old is not None:
                    old = np.asarray(old.value, value.dtype) if isinstance(old, Static) else old
                    value = jnp.where(fault == 0, value, old) if value.shape == old.shape else value
            changes[container.number] = value
        outputs = zip(results[: self._n_outputs], self._lowered.outputs, strict=False)
        return [cast(value, output, self._precision) for value, output in outputs], changes, fault

    def dry_run(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[int, int], bool]:
        """Check shapes without computing anything.

        Returns the outputs' shapes and dtypes; for each input that serves as an index, the length of the axis
        that it indexes; and whether a first axis is broadcast that was not declared to have length 1.
        """
        positions = {root: position for position, root in enumerate(self._lowered.inputs[: self._n_inputs])}
        limits: dict[int, int] = {}

        stretched = False
        branches = _holds(self._lowered.outputs, ["IfElse"])  # Only the compiled check knows which one is taken.

        def watch(node: Any, given: list[Any]) -> None:
            nonlocal stretched
            indices = list(index_limits(node, given))
            paired = node.inputs if isinstance(node.op, T.elemwise.Elemwise) else [index for index, _ in indices]
            shapes = {v: np.shape(value) for v, value in zip(node.inputs, given, strict=True) if v in paired}
            rows = {shape[0] for v, shape in shapes.items() if shape and not v.type.broadcastable[0]}
            stretched |= 1 in rows and len(rows) > 1
            for index, length in () if branches else indices:
                while op_name(index) in ("Cast", "DimShuffle", "Reshape", "ScalarFromTensor"):
                    index = index.owner.inputs[0]
                if index in positions:
                    limits[positions[index]] = min(length, limits.get(positions[index], length))

        with wide_types():
            results = jax.eval_shape(
                lambda *values: self._lowered(*values, watch=watch).results, *arrays, *map(self._outline, self.reads)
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
