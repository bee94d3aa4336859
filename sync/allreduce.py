"""Sums one flat vector over the ranks through host memory, again and again, by the best transport there is."""

import shutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .job import World
from .timing import Activity
from .transports.hierarchy import Hierarchy
from .transports.messages import Messages
from .transports.transport import Transport, aligned_zeros, chunks
from .transports.window import Window, window_bytes

HOST_TRANSPORTS = ("shared_memory", "hierarchical", "mpi")

_Result = TypeVar("_Result")


def choose_transport(wanted: str, node_sizes: Sequence[int], has_room: bool) -> str:
    """The transport for nodes with so many ranks each. ``has_room`` tells whether the windows fit."""
    if sum(node_sizes) == 1:
        return "shared_memory"
    if wanted == "auto":
        if not has_room or max(node_sizes) == 1:
            return "mpi"
        return "shared_memory" if len(node_sizes) == 1 else "hierarchical"
    if wanted == "shared_memory" and len(node_sizes) > 1:
        raise ValueError(
            f"transport='shared_memory' needs every rank on one node, but there are {len(node_sizes)}. "
            "Use 'hierarchical', or 'auto'."
        )
    if wanted != "mpi" and not has_room:
        raise ValueError(
            f"transport={wanted!r} needs more room than /dev/shm has. Enlarge it (docker's --shm-size), or use 'mpi'."
        )
    return wanted


def has_room_for(size: int) -> bool:
    """MPI would allocate a window that does not fit all the same, and the first write to it would crash."""
    try:
        return size <= shutil.disk_usage("/dev/shm").free
    except OSError:
        return True


class AllReduce:
    """Making one, using it and closing it are collective. Every rank gets the same sum, bit for bit.

    A result lies in a buffer that the next call overwrites, and that other ranks may share: do not write to it.
    ``Transport`` explains scales, notes and spans. A ``wire`` dtype applies to what MPI sends, not to a window.
    """

    def __init__(
        self,
        world: World,
        length: int,
        dtype: Any,
        name: str,
        *,
        transport: str = "auto",
        wire: np.dtype | None = None,
        note_length: int = 1,
    ) -> None:
        self._world, self._name, self._dtype, self._shape = world, name, np.dtype(dtype), (length,)
        world.require_same(f"{length} values of {self._dtype}", name=name)
        fits = world.local_size == 1 or has_room_for(window_bytes(world.local_size, length, dtype, note_length))
        #: Which of HOST_TRANSPORTS it is.
        self.kind = choose_transport(transport, list(map(len, world._nodes)), all(world.gather(fits, name=name)))
        self._transport: Transport
        if self.kind == "shared_memory":
            self._transport = Window(world, length, dtype, note_length, name)
        elif self.kind == "hierarchical":
            self._transport = Hierarchy(world, length, dtype, note_length, wire, name)
        else:
            spans, result = chunks(length, world.size), aligned_zeros(length, dtype)
            self._transport = Messages(world._watch, world._comm, spans, result, wire, name)
        self.spans, self.residual, self.commit = self._transport.spans, self._transport.residual, self._transport.commit
        self._closed = False
        world.barrier(name=name)

    def _run(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._closed:
            raise RuntimeError(f"{self._name} is closed.")
        # A sum that is not finite is for the caller to notice.
        with Activity("communication"), np.errstate(all="ignore"):
            result = operation(*arguments)
        if self._world.size > 1:
            self._world._watch.complete()
        return result

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        """The sum of the vectors."""
        vector = np.ascontiguousarray(vector, self._dtype)
        if vector.shape != self._shape:
            raise ValueError(f"{self._name} takes shape {self._shape}, not {vector.shape}.")
        return self.all_reduce(vector, 1, ())[0]

    def all_reduce(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        return self._run(self._transport.all_reduce, vector, scale, note)

    def reduce_scatter(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        return self._run(self._transport.reduce_scatter, vector, scale, note)

    def all_gather(self, chunk: np.ndarray) -> np.ndarray:
        return self._run(self._transport.all_gather, chunk)

    def total(self, note: Sequence[float]) -> list[float]:
        return self._run(self._transport.total, note)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._transport.close()
