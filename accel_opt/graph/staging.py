"""Moves a program's arguments from the host, and its outputs back, at little cost.

JAX wraps each numpy argument anew for each call, which is a large part of a small step. So on CPU arguments go into
lasting buffers, which XLA reads in place. On a GPU each transfer has a long wait, so the outputs start back together.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from accel_opt.graph import cpu
from accel_opt.graph.program import Program
from accel_opt.graph.residency import wide_types

# XLA on CPU reads a host array in place only if it starts on such a boundary.
_ALIGNMENT = 64
# Beside the bytes of a larger array the cost of a call is no matter, and a lasting copy would be.
_MOST_BYTES = 2 << 20
_MOST_SHAPES = 16
_Tree = TypeVar("_Tree")


def _over(buffer: np.ndarray) -> Any:
    """An array on the CPU that shows whatever is in ``buffer``; or, if there can be none, the buffer."""
    if not cpu.in_use():
        return buffer
    with wide_types():
        array = jax.device_put(buffer)
    return array if array.unsafe_buffer_pointer() == buffer.ctypes.data else buffer


def _lasting(like: np.ndarray) -> tuple[np.ndarray, Any]:
    """A buffer to write to, and the argument that shows its contents."""
    room = np.zeros(like.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    buffer = room[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
    return buffer, _over(buffer)


class Stage:
    """Passes arrays through lasting buffers. The call that takes them must be over before the next comes by."""

    def __init__(self) -> None:
        self._on_cpu = cpu.in_use()
        self._buffers: dict[tuple[Any, ...], list[tuple[int, np.ndarray, Any]]] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """Arguments keep their dtypes from call to call."""
        shapes = tuple([value.shape if type(value) is np.ndarray else None for value in arguments])
        if (buffers := self._buffers.get(shapes)) is None:
            if len(self._buffers) == _MOST_SHAPES:
                del self._buffers[next(iter(self._buffers))]
            buffers = self._buffers[shapes] = [
                (position, *_lasting(value))
                for position, value in enumerate(arguments)
                if self._on_cpu and type(value) is np.ndarray and 0 < value.nbytes <= _MOST_BYTES
            ]
        staged = list(arguments)
        for position, buffer, argument in buffers:
            buffer[...], staged[position] = arguments[position], argument
        return staged

    def tree(self, arguments: _Tree) -> _Tree:
        leaves, structure = jax.tree.flatten(arguments)
        return jax.tree.unflatten(structure, self(leaves))


class StagedProgram(Program):
    """A program whose arguments keep their dtypes from call to call, and whose outputs are a list, not empty."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._on_cpu = cpu.in_use()
        self._idle: dict[None, Stage] = {}

    def fetch(self, *arguments: Any, read: Callable[[Any], np.ndarray] = np.array) -> list[np.ndarray]:
        """Call it, and wait for its outputs. With ``read=np.asarray`` they are read-only, and not copied."""
        # It is taken out, so that a call from another thread makes its own. After an error it may still be read.
        stage = self._idle.pop(None, None) or Stage()
        with self.lock:  # XLA may read the variables until the outputs are there.
            results = self(*stage(arguments))
            for result in () if self._on_cpu else results:
                result.copy_to_host_async()
            outputs = list(map(read, results))
        self._idle[None] = stage
        return outputs
