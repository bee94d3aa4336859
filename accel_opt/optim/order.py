"""Keeps the sums of independent learners in the order in which they were written.

XLA may run work that is independent in another order on each rank. So within one traced function, a learner's sums
are made to need the result of those before them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp

from accel_opt.optim.state import LearnerState

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

_current_trace = getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state


class _Latest(threading.local):
    """The fault that the latest sum has returned, and the trace to which it belongs."""

    trace: object = None
    fault: jax.Array | None = None


_latest = _Latest()


def in_order(
    stage: Callable[Concatenate[LearnerState, _P], _Result],
) -> Callable[Concatenate[LearnerState, _P], _Result]:
    """For a function that sums between ranks, and returns the state, alone or first."""

    @functools.wraps(stage)
    def ordered(state: LearnerState, /, *arguments: _P.args, **keywords: _P.kwargs) -> _Result:
        trace = _current_trace(None)
        if _latest.fault is not None and _latest.fault is not state.fault and _latest.trace == trace:
            earlier = jax.lax.optimization_barrier(_latest.fault)
            state = state._replace(fault=jnp.where(earlier < 0, earlier, state.fault))  # No fault is negative.
        result = stage(state, *arguments, **keywords)
        following = result if isinstance(result, LearnerState) else result[0]  # type: ignore[index]
        _latest.trace, _latest.fault = trace, following.fault
        return result

    return ordered
