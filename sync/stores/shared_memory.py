"""A store that the ranks of one node map, each applying its own pushes under a lock per chunk.

The locks are the kernel's, on single bytes of the mapped file. Unlike MPI's, they need no help from another
rank, and a process that dies cannot keep one.
"""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np

from ..job import World
from ..waiting import poll, timeout_seconds
from .memory import MemoryStore, size_in_bytes
from .store import HURRIED, MOST_LOCKS, Schema, StoreError, Update

# Byte n locks chunk n. These two follow.
_COUNTERS, _GATE = MOST_LOCKS, MOST_LOCKS + 1


class SharedMemoryStore(MemoryStore):
    def __init__(self, schema: Schema, update: Update, file: IO[bytes], rank: int = 0) -> None:
        self._file, self._rank, self._timeout = file, rank, timeout_seconds()
        super().__init__(schema, update, mmap.mmap(file.fileno(), size_in_bytes(schema)))

    @classmethod
    def among(cls, world: World, schema: Schema, update: Update) -> Self:
        """Collective. The rows start at 0."""
        if world.local_size < world.size:
            raise ValueError("store='shared_memory' needs every rank on one node. Use store='server', or 'auto'.")
        with contextlib.ExitStack() as stack:
            offer = stack.enter_context(_new_file(size_in_bytes(schema))) if world.rank == 0 else None
            path, inode = world.gather(offer, name="the offer of shared memory")[0]
            try:
                if Path(path).stat().st_ino != inode:  # Ranks in containers number their processes differently.
                    raise FileNotFoundError(f"{path} is another file there")
                file, failure = Path(path).open("r+b", buffering=0), None  # noqa: SIM115  (the store closes it)
            except OSError as error:
                failure = f"rank {world.rank} cannot open the shared memory of rank 0 ({error})."
            if failures := list(filter(None, world.gather(failure, name="the opening of shared memory"))):
                raise StoreError(f"{failures[0]} Use store='server'.")
        return cls(schema, update, file, world.rank)

    def _try_lock(self, byte: int, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.lockf(self._file, mode | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)

    def _timed_out(self, what: str) -> StoreError:
        return StoreError(
            f"rank {self._rank} timed out after {self._timeout:g} s waiting for the lock on {what} of the central "
            "store: another rank is stuck while it holds it. If that rank is only slow, raise ACCEL_OPT_TIMEOUT."
        )

    @contextlib.contextmanager
    def _holding(self, byte: int, what: str, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        try:
            if not poll(lambda: self._try_lock(byte, mode), self._timeout):
                raise self._timed_out(what)
            yield
        finally:
            self._unlock(byte)

    def _counting(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(_COUNTERS, "the counters")

    def _pushing(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(_GATE, "the whole", fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        # No push starts while the counters are held, so a stream of them cannot keep the gate shut.
        with self._counting(), self._holding(_GATE, "the whole"):
            yield

    def _visits(self) -> Generator[int, None, None]:
        waiting = list(range(len(self._spans)))
        held: list[int] = []

        def take_any() -> bool:
            held.extend(next(([number] for number in waiting if self._try_lock(number)), []))
            return bool(held)

        while waiting:
            try:
                if not poll(take_any, self._timeout):
                    raise self._timed_out(f"chunk {waiting[0]}")
                waiting.remove(held[0])
                yield held[0]
            finally:
                if held:
                    self._unlock(held.pop())

    def hurry(self) -> None:
        self._timeout = min(self._timeout, HURRIED)

    def close(self, *, orderly: bool = True) -> None:
        self._file.close()
        # The mapping has a descriptor of its own, which goes with the last view of it.
        self._counters = self._clocks = self._ledger = self._rows = np.empty((0, 0), int)


@contextlib.contextmanager
def _new_file(size: int) -> Iterator[tuple[str, int]]:
    """A path by which other processes can open a new file for as long as this lasts, and its inode.

    The file never has a name, so no way of ending the job can leave it behind.
    """
    descriptor = os.memfd_create("accel-opt")
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        yield f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino
    finally:
        os.close(descriptor)
