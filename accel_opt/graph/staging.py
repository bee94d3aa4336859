"""Moves a program's arguments from the host, and its outputs back, at little cost.

JAX wraps each numpy argument anew for each call, which is a large part of a small step. On a GPU each transfer from or
to ordinary memory also takes far longer than such a step. So arguments go into lasting buffers that the device reads
by itself, and a GPU writes its outputs straight to pinned host memory.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accel_opt.graph import cpu, residency
from accel_opt.graph.program import Program
from accel_opt.graph.residency import to_device, wide_types

# XLA on CPU reads a host array in place only if it starts on such a boundary.
_ALIGNMENT = 64
# Beside the bytes of a larger array the cost of a call is no matter, and a lasting copy would be.
_MOST_BYTES = 2 << 20


def _over(buffer: np.ndarray) -> Any:
    """An array on the CPU that shows whatever is in ``buffer``; or, if there can be none, the buffer."""
    if not cpu.in_use():
        return buffer
    with wide_types():
        array = jax.device_put(buffer)
    return array if array.unsafe_buffer_pointer() == buffer.ctypes.data else buffer


class Passage:
    """Passes programs a host buffer whose contents change between calls, but never during one."""

    def __init__(self) -> None:
        self._buffer: Any = None
        self._argument: Any = None

    def __call__(self, buffer: np.ndarray) -> Any:
        if buffer is not self._buffer:
            self._buffer, self._argument = buffer, _over(buffer)
        return self._argument


def _memory(kind: str) -> Any:
    return to_device(np.int32(0)).sharding.with_memory_kind(kind)


def _lasting(like: np.ndarray) -> tuple[np.ndarray, Any]:
    """A buffer to write to, and the argument that shows its contents."""
    if residency.pins():
        with wide_types():
            array = jax.device_put(np.zeros_like(like, order="C"), _memory("pinned_host")).block_until_ready()
        raw: Any = (ctypes.c_char * like.nbytes).from_address(array.unsafe_buffer_pointer())
        return np.frombuffer(raw, like.dtype).reshape(like.shape), array
    room = np.zeros(like.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    buffer = room[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
    return buffer, _over(buffer)


def _jit(traced: Callable[..., Any], **options: Any) -> Any:
    if not residency.pins():
        return jax.jit(traced, **options)
    device = _memory("device")

    def through_pinned_memory(donated: Any, kept: Any, arguments: Any) -> Any:
        return traced(donated, kept, jax.device_put(arguments, device))

    through_pinned_memory.__name__ = traced.__name__
    options |= {"in_shardings": (device, device, None), "out_shardings": (device, _memory("pinned_host"))}
    return jax.jit(through_pinned_memory, **options)


class StagedProgram(Program):
    """A program whose arguments keep their dtypes from call to call, and whose outputs are a list, not empty."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, jit=_jit, **options)
        self._stages: dict[tuple[Any, ...], list[tuple[int, np.ndarray, Any]]] = {}

    def fetch(self, *arguments: Any, read: Callable[[Any], np.ndarray] = np.array) -> list[np.ndarray]:
        """Call it, and wait for its outputs. With ``read=np.asarray`` they are read-only, and not copied."""
        shapes = tuple([value.shape if type(value) is np.ndarray else None for value in arguments])
        # It is taken out, so that a call from another thread makes its own. After an error it may still be read.
        stage = self._stages.pop(shapes, None) or [
            (position, *_lasting(value))
            for position, value in enumerate(arguments)
            if type(value) is np.ndarray and 0 < value.nbytes <= _MOST_BYTES
        ]
        staged = list(arguments)
        for position, buffer, argument in stage:
            buffer[...], staged[position] = arguments[position], argument
        outputs = list(map(read, self(*staged)))
        self._stages[shapes] = stage
        return outputs
