"""Messages from one rank to another, sorted by name as they arrive. Nothing here waits."""

import collections
from typing import Any

import numpy as np

_TAG = 1
#: Before MPI 4, as in Open MPI 4 and 5, a count must be below 2**31.
LARGEST_PIECE = 2**30


class Post:
    """A message is a name, a description and raw bytes. Those from one rank arrive in the order sent.

    It travels in pieces of LARGEST_PIECE bytes, and ends with a shorter one, which may be empty.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self.sent, self.received = [0] * comm.size, [0] * comm.size
        self._leaving: list[collections.deque[Any]] = [collections.deque() for _ in range(comm.size)]
        self._leaving_bytes = [0] * comm.size
        self._arriving: collections.deque[Any] = collections.deque()
        self._pieces: list[list[np.ndarray]] = [[] for _ in range(comm.size)]
        #: By sender and name, each message's description and bytes.
        self.boxes: dict[tuple[int, str], collections.deque[Any]] = collections.defaultdict(collections.deque)

    def send(self, rank: int, name: str, description: str, data: np.ndarray) -> None:
        label = f"{description}\n{name}".encode()
        message = np.concatenate([np.frombuffer(len(label).to_bytes(8, "little") + label, np.uint8), data])
        for start in range(0, len(message) + 1, LARGEST_PIECE):
            piece = message[start : start + LARGEST_PIECE]
            # A synchronous send stays unfinished until it is taken, so the backlog is known here.
            self._leaving[rank].append((self._comm.Issend(piece, rank, _TAG), piece))
        self._leaving_bytes[rank] += len(message)
        self.sent[rank] += 1

    def backlog(self, rank: int) -> int:
        """How many pieces ``rank`` has yet to take."""
        leaving = self._leaving[rank]
        while leaving and leaving[0][0].Test():
            self._leaving_bytes[rank] -= len(leaving.popleft()[1])
        return len(leaving)

    def backlog_bytes(self, rank: int) -> int:
        return self._leaving_bytes[rank] if self.backlog(rank) else 0

    def collect(self, rank: int | None = None) -> None:
        """Take one more piece from ``rank``, or from anyone, and put what has arrived into the boxes."""
        status = self._mpi.Status()
        if found := self._comm.Improbe(self._mpi.ANY_SOURCE if rank is None else rank, _TAG, status):
            piece = np.empty(status.Get_count(), np.uint8)
            self._arriving.append((found.Irecv(piece), status.source, piece))
        while self._arriving and self._arriving[0][0].Test():
            _, source, piece = self._arriving.popleft()
            self._pieces[source].append(piece)
            if len(piece) < LARGEST_PIECE:
                self._deliver(source)

    def _deliver(self, source: int) -> None:
        pieces, self._pieces[source] = self._pieces[source], []
        message = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        end = 8 + int.from_bytes(message[:8].tobytes(), "little")
        description, _, name = message[8:end].tobytes().decode().partition("\n")
        self.boxes[source, name].append((description, message[end:]))
        self.received[source] += 1
