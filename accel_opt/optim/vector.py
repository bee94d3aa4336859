"""The parameters as one flat vector, and the two places where it can live."""

import bisect
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _portions
from accel_opt.graph import views
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.residency import Block, Container, locks_of, require_unowned
from accel_opt.sync.transports.transport import aligned_zeros

_SMALL = 1024


def parameters_of(target: Any) -> list[Variable]:
    """The trainable shared variables of a network or a list, each once."""
    listed = target.get_params(trainable=True) if hasattr(target, "get_params") else target
    if is_variable(listed) or not hasattr(listed, "__iter__"):
        raise TypeError("target must be a list of shared variables, or have get_params(trainable=True).")
    parameters: dict[Container, Variable] = {}
    for position, parameter in enumerate(listed):
        if not is_shared(parameter):
            raise TypeError(f"Parameter {position} ({parameter}) is not a shared variable.")
        if getattr(parameter, "dtype", None) not in ("float32", "float64"):
            raise TypeError(f"Parameter {position} ({parameter}) is {parameter.type}; it must be float32 or float64.")
        parameters.setdefault(Container.of(parameter), parameter)
    if not parameters:
        raise ValueError("target has no trainable parameters.")
    by_dtype = {parameter.dtype: parameter for parameter in parameters.values()}
    if len(by_dtype) > 1:
        raise TypeError(
            f"The parameters share one vector, and so one dtype, but {by_dtype['float32']} is float32 and "
            f"{by_dtype['float64']} is float64. Cast the initial values."
        )
    return list(parameters.values())


def _extremes(value: np.ndarray) -> np.ndarray:
    """They show any NaN or infinity, and need no array of flags."""
    return np.array([value.min(initial=0), value.max(initial=0)], value.dtype)


def require_numbers(value: np.ndarray, dtype: np.dtype, label: str, *, finite: bool) -> None:
    """Refuse NaN, what would overflow ``dtype``, and with ``finite`` any infinity."""
    if value.dtype.kind not in "biuf" and not np.can_cast(value.dtype, dtype):
        raise ValueError(f"{label} is {value.dtype}, which a variable of {dtype} cannot hold.")
    if value.dtype.kind != "f":
        return
    extremes = _extremes(value)
    if np.isnan(extremes).any() or (finite and np.isinf(extremes).any()):
        raise ValueError(f"{label} holds NaN or infinity, so it is damaged or has diverged. Load an earlier one.")
    if dtype.kind == "f" and (np.isfinite(extremes) & (np.abs(extremes) > np.finfo(dtype).max)).any():
        raise ValueError(f"{label} holds numbers that are too large for {dtype}. Make the variable {value.dtype}.")


class Joined:
    """Arrays end to end, as a vector that is made only a slice at a time."""

    def __init__(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> None:
        self._parts = [part.reshape(-1) for part in parts]
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        self.shape, self.dtype = (self._starts[-1],), dtype

    def parts_in(self, span: slice) -> list[np.ndarray]:
        start, stop, _ = span.indices(self.shape[0])
        touched = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return [self._parts[n][max(0, start - self._starts[n]) : stop - self._starts[n]] for n in touched]

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.concatenate([np.empty(0, self.dtype), *self.parts_in(span)], dtype=self.dtype)


class Layout:
    """Where each parameter lies in the vector."""

    def __init__(self, parameters: Sequence[Variable]) -> None:
        self.dtype = np.dtype(parameters[0].dtype)
        self.names: list[str] = [parameter.name or "" for parameter in parameters]
        #: Position and name together, since names may repeat or be missing.
        self.keys = [f"{position}:{name}" for position, name in enumerate(self.names)]
        values = [np.asarray(parameter.get_value(borrow=True)) for parameter in parameters]
        self.shapes = [value.shape for value in values]
        #: The keys of those that hold an infinity on purpose, as a mask does.
        self.masks = {key for key, value in zip(self.keys, values, strict=True) if np.isinf(_extremes(value)).any()}
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))
        self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
        self.size = ends[-1]
        #: The number of those whose kernels take far longer to compile than to run.
        self.small_tensors = sum(value.size <= _SMALL for value in values)

    def split(self, vector: Any) -> list[Any]:
        return [views.part_of(vector, span, shape) for span, shape in zip(self.spans, self.shapes, strict=True)]

    def join(self, parts: Sequence[Any]) -> Any:
        """The parts as one vector, while tracing."""
        return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=self.dtype)


class HostVector:
    """Keeps the shared variables true, by making each a view of one host vector."""

    def __init__(self, parameters: Sequence[Variable], layout: Layout) -> None:
        self._vector = aligned_zeros(layout.size, layout.dtype)
        self._containers = list(map(Container.of, parameters))
        self._views = list(zip(self._containers, layout.split(self._vector), strict=True))
        self._locks, self._assigned = locks_of(self._containers), False
        self.peek()

    def peek(self) -> np.ndarray:
        for container, view in self._views:
            # Something else has set the variable: `set_value`, a compiled update, another optimizer.
            if container.peek() is not view or container.block is not None:
                require_unowned(container)
                if np.shape(container.value) != view.shape:
                    raise ValueError(
                        f"The parameter {container.name} had shape {view.shape} when the optimizer was initialized, "
                        f"and now has {np.shape(container.value)}."
                    )
                view[...] = container.value
                container.storage[0] = view
        return self._vector

    take = peek

    def put(self, value: Any) -> None:
        self._note_writer()
        np.copyto(self._vector, np.asarray(value))

    def assign(self, vector: _portions.Rows) -> None:
        self._note_writer()
        self._assigned = True
        _portions.copy(vector, self.peek())

    def _note_writer(self) -> None:
        for lock in self._locks:
            lock.writers.add(threading.get_ident())

    def may_be_edited(self) -> bool:
        """By anything but this optimizer's steps, since ``forget_edits``."""
        self.peek()
        return self._assigned or any(container.exposed for container in self._containers)

    def forget_edits(self) -> None:
        self._assigned = False
        for container in self._containers:
            container.exposed = container.exposed and container.is_on_loan(owners=1)

    def pull(self) -> None:
        """The shared variables are true already."""

    def release(self) -> None:
        """The views are ordinary arrays, and can stay."""


class DeviceVector(Block):
    """Keeps the parameters on the device, where every compiled function finds them."""

    _unedited: jax.Array | None = None

    def may_be_edited(self) -> bool:
        return self.peek() is not self._unedited  # Any write replaces the buffer.

    def forget_edits(self) -> None:
        self._unedited = self.value


Vector = HostVector | DeviceVector
