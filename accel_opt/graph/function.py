"""``compile_function``: the library's ``function``, run by XLA."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from accel_opt.graph import checks
from accel_opt.graph.computation import Computation, Pairs, Scope, check_inputs
from accel_opt.graph.library import Variable, require_variable
from accel_opt.graph.staging import StagedProgram

#: A variable, or a list or dict of them.
Outputs: TypeAlias = Variable | Sequence[Variable] | Mapping[str, Variable] | None


def listed_outputs(outputs: Outputs) -> tuple[list[Variable], Callable[[list[Any]], Any]]:
    """The variables, and a function that gives their values the same form."""
    keys = list(outputs) if isinstance(outputs, Mapping) else None
    single = outputs is not None and not isinstance(outputs, Mapping | list | tuple)
    listed = [outputs] if single else list(outputs.values() if isinstance(outputs, Mapping) else outputs or ())
    for position, output in enumerate(listed):
        require_variable(output, f"output {position}")

    def arrange(values: list[Any]) -> Any:
        if single:
            return values[0]
        return values[: len(listed)] if keys is None else dict(zip(keys, values, strict=False))

    return listed, arrange


def compile_function(
    inputs: Sequence[Variable],
    outputs: Outputs = None,
    updates: Pairs = None,
    givens: Pairs = None,
    log_name: str | None = None,
    *,
    no_default_updates: bool | Sequence[Variable] = False,
) -> Callable[..., Any]:
    """Compile a graph into a function that takes one array for each input and returns numpy arrays.

    Args:
        inputs: The variables that the caller supplies. Unused ones are allowed.
        outputs: A variable, or a list or dict of them; the result has the same form.
        updates: New values for shared variables, which then stay on the device between calls.
        givens: Substitutions to make in the outputs and updates.
        log_name: The function's name in logs and profiles.
        no_default_updates: Whether to leave out all default updates, or the shared variables whose to leave out.

    Raises:
        LoweringError: If the graph holds an op that cannot run under XLA.

    The function raises IndexError for an index out of range, and what a failed assertion asks for. It has then
    updated nothing.
    """
    listed, arrange = listed_outputs(outputs)
    computation = Computation(
        check_inputs(inputs), listed, updates=updates, givens=givens, no_default_updates=no_default_updates
    )

    def body(scope: Scope, _: Any, *arrays: Any) -> tuple[Scope, Sequence[Any], Any]:
        results, changes, fault = computation(arrays, scope)
        if fault is None:
            # With nothing to read back, the call would return while XLA still reads the caller's arrays.
            return changes, (), results or [np.int8(0)]
        # Compiled code cannot choose between two shapes, so the host gets the old value to put back.
        reshaped = [
            (np.int32(position), scope[container.number])
            for position, container in enumerate(computation.writes)
            if np.shape(changes[container.number]) != np.shape(scope[container.number])
        ]
        return changes, (), [*results, *itertools.chain(*reshaped), fault]

    program = StagedProgram(log_name or "function", body, [computation])
    feed, count = computation.feed, len(listed)

    def function(*arrays: Any) -> Any:
        values = program.fetch(*feed(arrays))
        if len(values) > count and values[-1]:
            for position, old in zip(values[count:-1:2], values[count + 1 :: 2], strict=True):
                computation.writes[position].value = old
            checks.require_none(values[-1])
        return arrange(values)

    return function
