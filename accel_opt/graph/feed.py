"""Checks and casts the arrays that a caller passes for a graph's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from accel_opt.graph.library import Variable
from accel_opt.graph.lowering import Static


def label(variable: Variable, position: int) -> str:
    """How messages speak of an input."""
    return f"input {position}" + (f" ({variable.name!r})" if variable.name else "")


class Feed:
    def __init__(self, inputs: Sequence[Variable], dtypes: Sequence[DTypeLike], static: Collection[int]) -> None:
        self.labels = [label(variable, position) for position, variable in enumerate(inputs)]
        self._dtypes = [np.dtype(dtype) for dtype in dtypes]
        self._shapes = [variable.type.shape for variable in inputs]
        self._fixed = [[(a, n) for a, n in enumerate(shape) if n is not None] for shape in self._shapes]
        self._static = sorted(position for position in static if position < len(inputs))

    def __call__(self, values: Sequence[Any], *, stacked: bool = False, ambient: bool = False) -> list[Any]:
        """The values as arrays of the inputs' dtypes. If ``stacked``, all but scalars have one more axis.

        With ``ambient`` they are for the caller's own JAX, which may be in 32 bits.
        """
        if type(values) not in (list, tuple) and (
            isinstance(values, np.ndarray | jax.Array | Mapping) or not hasattr(values, "__len__")
        ):
            raise TypeError(f"arrays must be a list with one array for each input, not {type(values).__name__}.")
        dtypes = list(map(jax.dtypes.canonicalize_dtype, self._dtypes)) if ambient else self._dtypes
        if len(values) != len(self.labels):
            raise ValueError(
                f"Expected {len(self.labels)} arrays, one for each of [{', '.join(self.labels)}], "
                f"but got {len(values)}."
            )
        arrays = []
        for position, value in enumerate(values):
            if type(value) is not np.ndarray or value.dtype != dtypes[position]:
                value = _cast(value, dtypes[position], self.labels[position])
            shape = value.shape[1:] if stacked else value.shape
            fixed = self._fixed[position]
            if len(shape) != len(self._shapes[position]) or (fixed and any(shape[a] != n for a, n in fixed)):
                wanted = ", ".join("any" if n is None else str(n) for n in self._shapes[position])
                raise ValueError(
                    f"{self.labels[position]} must have shape ({'steps, ' * stacked}{wanted}), "
                    f"but the array has shape {value.shape}."
                )
            arrays.append(value)
        for position in self._static:
            if arrays[position].ndim:
                raise ValueError(f"{self.labels[position]} decides a shape, so all steps must share one value.")
            arrays[position] = Static(int(arrays[position]))
        return arrays


def _cast(value: Any, dtype: np.dtype, name: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        if dtype.kind in "biu" and not np.can_cast(value.dtype, dtype, "same_kind"):
            raise TypeError(f"{name} must hold {dtype} values, but the array holds {value.dtype}. Cast it.")
        return value.astype(dtype)
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from error
    if array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise TypeError(f"{name} must hold {dtype} values, but the array holds {array.dtype}.")
    if dtype.kind in "fc" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if not np.array_equal(cast, array):
        raise ValueError(f"{name} is {dtype}, which cannot hold the {array.dtype} values given for it.")
    return cast
