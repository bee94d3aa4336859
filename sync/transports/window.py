"""Sums within a node, in an MPI shared-memory window that every rank there reads and writes directly."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..job import World
from ..privacy import private_files
from ..timing import Activity
from .transport import (
    ALIGNMENT,
    SMALL,
    Transport,
    add_into,
    aligned_zeros,
    chunks,
    scale_into,
)

# Flags lie this many int64 apart, so that no two share a cache line.
_FLAG_STRIDE = 16


def _free_unused(world: World, name: str) -> None:
    """Free the node's windows that no rank has an array over any more. Freeing one sooner would invite a crash."""
    unused = world.gather([bytes_of() is None for _, bytes_of in world._windows], name=name)
    node = next(node for node in world._nodes if world.rank in node)
    for position in reversed(range(len(world._windows))):
        if all(unused[rank][position] for rank in node):
            window, _ = world._windows.pop(position)
            window.Unlock_all()
            window.Free()


def allocate(world: World, size: int, name: str) -> tuple[Any, np.ndarray]:
    """A window and its bytes. MPI's calls for that block, so they come after a wait that cannot."""
    _free_unused(world, name)
    if world.local_size == 1:
        return None, aligned_zeros(size, np.uint8)
    mpi = world._mpi
    with private_files():
        window = mpi.Win.Allocate_shared(0 if world.local_rank else size + ALIGNMENT, 1, comm=world._node)
    window.Lock_all(mpi.MODE_NOCHECK)  # Sync, the memory fence, is allowed only within an epoch.
    raw = np.frombuffer(window.Shared_query(0)[0], np.uint8)
    world._windows.append((window, weakref.ref(raw)))  # Every view keeps it alive.
    # Until its pages are touched, they count as free when the room for another window is checked.
    np.array_split(raw, world.local_size)[world.local_rank].fill(0)
    window.Sync()
    start = -raw.ctypes.data % ALIGNMENT
    return window, raw[start : start + size]


def _outline(ranks: int, length: int, dtype: np.dtype, note_length: int) -> list[tuple[int, int, np.dtype]]:
    """Rows, columns and dtype of the flags, the notes, the ranks' slots and the result.

    Notes and small vectors have two sets of rows, used in turn: a rank may write the next while others read.
    """
    sets = 2 if ranks * length * dtype.itemsize <= SMALL else 1
    return [
        (ranks, _FLAG_STRIDE, np.dtype(np.int64)),
        (2 * ranks, note_length, np.dtype(np.float64)),
        (sets * ranks, length, dtype),
        (1, length, dtype),
    ]


def _pitch(columns: int, dtype: np.dtype) -> int:
    return -(-columns * dtype.itemsize // ALIGNMENT) * ALIGNMENT


def window_bytes(ranks: int, length: int, dtype: Any, note_length: int) -> int:
    return sum(rows * _pitch(n, kind) for rows, n, kind in _outline(ranks, length, np.dtype(dtype), note_length))


class Window(Transport):
    """Each rank copies out the spans of the others, and sums its own span of them all.

    Ranks meet by counting up a flag of their own and watching the others', with no call that could block.
    """

    def __init__(self, world: World, length: int, dtype: Any, note_length: int, name: str) -> None:
        self._world, self._name, self._rank, self._size = world, name, world.local_rank, world.local_size
        self.spans = chunks(length, self._size)
        self._own = self.spans[self._rank]
        self._window, data = allocate(world, window_bytes(self._size, length, dtype, note_length), name)
        tables, start = [], 0
        for rows, columns, kind in _outline(self._size, length, np.dtype(dtype), note_length):
            end = start + rows * _pitch(columns, kind)
            tables.append(data[start:end].view(kind).reshape(rows, -1)[:, :columns])
            start = end
        flags, notes, slots, [self.result] = tables
        # For so few numbers, a memoryview is several times faster than numpy.
        self._flags: Any = flags[:, 0].data
        rows_of_notes: list[Any] = [row.data for row in notes]
        self._notes = [rows_of_notes[: self._size], rows_of_notes[self._size :]]
        self._slots = [list(slots[: self._size]), list(slots[-self._size :])]
        self._is_small = len(slots) > self._size
        self._private = aligned_zeros(length if self._is_small else self._own.stop - self._own.start, dtype)
        self._chunk = self._private[: self._own.stop - self._own.start]
        self._meetings = 0
        #: What others may still be reading, until the next meeting.
        self._in_use: object = None
        world.barrier(name=name)

    def meet(self, note: Sequence[float] = (), activity: str = "communication") -> list[float]:
        """Wait for the node's ranks. Whatever they wrote before this can be read after it."""
        if not (window := self._window):
            return list(note)
        self._meetings = count = self._meetings + 1
        notes, flags = self._notes[count % 2], self._flags
        for position, number in enumerate(note):
            notes[self._rank][position] = number
        window.Sync()
        flags[self._rank] = count
        if min(flags) < count:
            with Activity(activity):
                self._world._watch.until(lambda: min(flags) >= count, self._name)
        window.Sync()
        self._in_use = None
        return [sum([row[position] for row in notes]) for position in range(len(note))]

    def total(self, note: Sequence[float]) -> list[float]:
        return self.meet(note)

    def reduce_scatter(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        out = self._chunk
        if self._in_use is self._slots:
            self.meet()
        own, slots = self._own, self._slots[(self._meetings + 1) % 2]
        for others in (slice(own.start), slice(own.stop, None)):
            scale_into(slots[self._rank][others], vector[others], scale)
        totals = self.meet(note, "waiting")
        mine = vector[own]
        if scale != 1:
            scale_into(mine := out, vector[own], scale)
        add_into(out, [mine, *(slot[own] for rank, slot in enumerate(slots) if rank != self._rank)])
        self._in_use = self._slots
        return out, totals

    def share_sum(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> list[float]:
        """Leave the sum in ``result``, which ``vector`` must not be.

        Of each span, one rank's part goes straight there and the rest is added in place. That keeps less in cache.
        """
        if self._in_use is not None:
            self.meet(activity="waiting")
        slots, own, follower = self._slots[(self._meetings + 1) % 2], self._own, (self._rank + 1) % self._size
        for owner, span in enumerate(self.spans):
            if (owner + 1) % self._size == self._rank:
                scale_into(self.result[span], vector[span], scale)
            elif owner != self._rank:
                scale_into(slots[self._rank][span], vector[span], scale)
        totals = self.meet(note, "waiting")
        if self._size > 1:
            mine, out = vector[own], self.result[own]
            if scale != 1:
                scale_into(mine := self._chunk, vector[own], scale)
            add_into(out, [out, mine, *(slot[own] for n, slot in enumerate(slots) if n not in (self._rank, follower))])
        self.meet()
        self._in_use = self.result
        return totals

    def share(self, chunk: np.ndarray, span: slice) -> None:
        """Leave every rank's chunk in ``result``."""
        if self._in_use is self.result:
            self.meet()
        self.result[span] = chunk
        self.meet()
        self._in_use = self.result

    def announce(self, note: Sequence[float]) -> list[float]:
        """Pass on the note of the node's first rank, and with it what that rank wrote to ``result``."""
        note = self.meet([0.0] * len(note) if self._rank else note)
        self._in_use = self.result
        return note

    def all_reduce(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        if not self._is_small:
            return self.result, self.share_sum(vector, scale, note)
        slots = self._slots[(self._meetings + 1) % 2]
        scale_into(slots[self._rank], vector, scale)
        totals = self.meet(note, "waiting")
        add_into(self._private, slots)
        return self._private, totals

    def all_gather(self, chunk: np.ndarray) -> np.ndarray:
        self.share(chunk, self._own)
        return self.result
