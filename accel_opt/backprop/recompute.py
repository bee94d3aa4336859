"""Gradient checkpointing (Chen et al. 2016): trade a second forward pass for the memory of the first."""

import functools
from collections.abc import Callable
from typing import Any

from accel_opt.graph.fence import fenced
from accel_opt.graph.library import Variable, require_variable
from accel_opt.graph.subgraph import require_repeatable, trace


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """``f``, made to keep only its inputs for the backward pass, which computes the rest again.

    ``f`` maps graph variables to one, or to a tuple or list of them. Outputs and gradients are those of ``f``,
    also for the parameters and other variables that it captures, and its random draws are replayed exactly.
    Each call of the result calls ``f`` once, with the same arguments.
    """
    if not callable(f):
        raise TypeError(f"recompute_grad takes a function, not {type(f).__name__}. Write recompute_grad(f)(x).")
    role = f"The recomputed function {getattr(f, '__name__', type(f).__name__)!r}"

    @functools.wraps(f, updated=())  # A layer's attributes stay with the layer.
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        returned: Any = None

        def call() -> list[Variable]:
            nonlocal returned
            returned = f(*args, **kwargs)
            listed = returned if isinstance(returned, tuple | list) else [returned]
            return [require_variable(value, f"{role}: output {position}") for position, value in enumerate(listed)]

        # To the trace, arguments are captured variables like any other, so they may come in any container.
        made = trace(call, [])
        require_repeatable(made.graph, role)
        outputs = fenced(made.graph, made.captured)
        if not isinstance(returned, tuple | list):
            return outputs[0]
        return getattr(type(returned), "_make", type(returned))(outputs)

    return recomputed
