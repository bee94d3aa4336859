"""Float64 data in a learner whose caller has JAX in 32 bits, where it would be rounded before it is subtracted."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt.graph.compiled import is_tracing
from accel_opt.graph.computation import Computation
from accel_opt.graph.residency import Container, wide_types
from accel_opt.optim.state import LearnerState
from accel_opt.optim.variables import Variables

_Result = TypeVar("_Result")
# The state holds a shared variable in float32. Up to this error that is rounding like any other.
_TOLERANCE = 1e-4
_WAYS_OUT = "Set jax_enable_x64, or take the difference beforehand and declare the variable float32."


class WideInputs:
    """Runs a graph in 64 bits if it needs them, and refuses where that is too late."""

    def __init__(self, computation: Computation, parameters: Collection[Container], variables: Variables) -> None:
        inputs, self._shared = computation.cancelled(parameters)
        self._labels, self._variables = [computation.feed.labels[position] for position in inputs], variables

    def require_shared_fit(self) -> None:
        for container in self._shared if _is_narrow() else ():
            value = np.asarray(container.value)
            if (np.abs(value - value.astype(np.float32)) > _TOLERANCE).any():
                raise TypeError(
                    f"The graph adds or subtracts the float64 shared variable {container.name or '(unnamed)'}, and JAX "
                    f"is in 32 bits, where the state would round it. {_WAYS_OUT}"
                )

    def __call__(
        self, run: Callable[[LearnerState], _Result], state: LearnerState, arrays: Sequence[ArrayLike]
    ) -> _Result:
        if not self._labels or not _is_narrow():
            return run(state)
        if is_tracing(state, arrays):
            raise TypeError(
                f"The graph adds or subtracts {', '.join(self._labels)} in float64, and within your own jit, scan or "
                f"vmap JAX has rounded that to 32 bits. {_WAYS_OUT}"
            )
        with wide_types():
            results = run(self._variables.widened(state))
        return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)) if x.dtype.itemsize > 4 else x, results)


def _is_narrow() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) != np.float64
