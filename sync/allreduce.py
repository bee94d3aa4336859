"""Sums one flat vector over the ranks, again and again."""

from typing import Any

import numpy as np

from sync.job import World

# XLA on CPU reads a host array in place only if it starts on such a boundary.
_ALIGNMENT = 64


def aligned_zeros(length: int, dtype: Any) -> np.ndarray:
    size = length * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype)


class AllReduce:
    """Making one and closing it are collective. Every rank gets the same sum, bit for bit."""

    def __init__(self, world: World, length: int, dtype: Any, name: str) -> None:
        self._world, self._name = world, name
        self._sum = aligned_zeros(length, dtype)
        self._comm = None
        world.require_same(f"{length} values of {self._sum.dtype}", name=name)
        if world.size > 1:
            # On a communicator of its own, no other collective can be taken for this one.
            self._comm, request = world._comm.Idup()
            world._watch.collective(request, name)

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        """The sum, in a buffer that the next call overwrites."""
        if self._comm is None:
            return vector
        self._world._watch.collective(self._comm.Iallreduce(vector, self._sum), self._name)
        return self._sum

    def close(self) -> None:
        if self._comm is not None:
            self._comm.Free()
            self._comm = None
