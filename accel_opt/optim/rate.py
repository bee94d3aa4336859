"""An optimizer's learning rate, for JAX to trace."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from accel_opt import schedules
from accel_opt.graph.computation import Computation
from accel_opt.graph.library import is_variable
from accel_opt.optim.progress import Factor
from accel_opt.optim.state import LearnerState
from accel_opt.optim.variables import Variables


def traced_rate(factors: Sequence[Factor], variables: Variables) -> Callable[[LearnerState], jax.Array] | None:
    """The product of the factors. None if one is a Python function other than our schedules."""
    graphs = [factor for factor in factors if is_variable(factor)]
    functions = [factor for factor in factors if not is_variable(factor) and callable(factor)]
    if not all(map(schedules._is_traceable, functions)):
        return None
    number = math.prod(float(factor) for factor in factors if not is_variable(factor) and not callable(factor))
    if computation := Computation([], graphs) if graphs else None:
        variables.add(computation)

    def rate(state: LearnerState) -> jax.Array:
        values, _, fault = computation([], variables.scope(state)) if computation else ([], {}, None)
        if fault is not None:
            values.append(jnp.where(fault == 0, 1, jnp.nan))
        values += [function(state.steps) for function in functions]  # type: ignore[arg-type]
        return jnp.asarray(math.prod(values, start=number), state.params.dtype)

    return rate
