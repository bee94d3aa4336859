"""Hands a program host arrays at little cost.

JAX wraps each numpy argument anew for each call, which is a large part of a small step. On CPU one device array can
lie over a host buffer for good.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from accel_opt.graph import cpu
from accel_opt.graph.parcel import Parcel, fits
from accel_opt.graph.residency import wide_types

# XLA on CPU reads a host array in place only if it starts on such a boundary.
_ALIGNMENT = 64


def _over(buffer: np.ndarray) -> Any:
    """A device array that shows whatever is in ``buffer``, or None if there can be none."""
    if not cpu.in_use():
        return None
    with wide_types():
        array = jax.device_put(buffer)
    return array if array.unsafe_buffer_pointer() == buffer.ctypes.data else None


def _aligned_like(array: np.ndarray) -> np.ndarray:
    raw = np.zeros(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)


class Passage:
    """Passes programs a host buffer whose contents change between calls, but never during one."""

    def __init__(self) -> None:
        self._buffer: Any = None
        self._argument: Any = None

    def __call__(self, buffer: np.ndarray) -> Any:
        if buffer is not self._buffer:
            array = _over(buffer)
            self._buffer, self._argument = buffer, buffer if array is None else array
        return self._argument


class Stage:
    """Lasting buffers for arguments of the shapes and dtypes of ``values``. It serves one call at a time."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._places = []
        for position, value in enumerate(values):
            if _is_small(value):
                buffer = _aligned_like(value)
                if (array := _over(buffer)) is not None:
                    self._places.append((position, buffer, array))

    def load(self, values: Sequence[Any]) -> list[Any]:
        """The arguments that stand for ``values``."""
        arguments = list(values)
        for position, buffer, array in self._places:
            buffer[...] = arguments[position]
            arguments[position] = array
        return arguments


class PackingStage:
    """The same for a GPU, where each transfer has a cost of its own: the arguments travel as one parcel."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._parcel = Parcel.empty(values, [n for n, value in enumerate(values) if _is_small(value)])
        self._views = self._parcel.views()

    def load(self, values: Sequence[Any]) -> list[Any]:
        loose = list(values)
        for position, view in self._views.items():
            view[...], loose[position] = loose[position], None
        return [Parcel(self._parcel.words, loose, self._parcel.contents)]


def stage_for(values: Sequence[Any]) -> Stage | PackingStage:
    return Stage(values) if cpu.in_use() else PackingStage(values)


def _is_small(value: Any) -> bool:
    return type(value) is np.ndarray and fits(value)
