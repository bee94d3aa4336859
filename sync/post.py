"""Messages from one rank to another, sorted by name as they arrive. Nothing here waits."""

import collections
from typing import Any

import numpy as np

_TAG = 1


class Post:
    """A message is a name, a description and raw bytes. Those from one rank arrive in the order sent."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self.sent, self.received = [0] * comm.size, [0] * comm.size
        self._leaving: list[collections.deque[Any]] = [collections.deque() for _ in range(comm.size)]
        self._leaving_bytes = [0] * comm.size
        self._arriving: collections.deque[Any] = collections.deque()
        #: By sender and name, each message's description and bytes.
        self.boxes: dict[tuple[int, str], collections.deque[Any]] = collections.defaultdict(collections.deque)

    def send(self, rank: int, name: str, description: str, data: np.ndarray) -> None:
        label = f"{description}\n{name}".encode()
        message = np.concatenate([np.frombuffer(len(label).to_bytes(8, "little") + label, np.uint8), data])
        # A synchronous send stays unfinished until it is taken, so the backlog is known here.
        self._leaving[rank].append((self._comm.Issend(message, rank, _TAG), message))
        self._leaving_bytes[rank] += len(message)
        self.sent[rank] += 1

    def backlog(self, rank: int) -> int:
        """How many messages ``rank`` has yet to take."""
        leaving = self._leaving[rank]
        while leaving and leaving[0][0].Test():
            self._leaving_bytes[rank] -= len(leaving.popleft()[1])
        return len(leaving)

    def backlog_bytes(self, rank: int) -> int:
        return self._leaving_bytes[rank] if self.backlog(rank) else 0

    def collect(self, rank: int | None = None) -> None:
        """Take one more message from ``rank``, or from anyone, and put what has arrived into the boxes."""
        status = self._mpi.Status()
        if found := self._comm.Improbe(self._mpi.ANY_SOURCE if rank is None else rank, _TAG, status):
            message = np.empty(status.Get_count(), np.uint8)
            self._arriving.append((found.Irecv(message), status.source, message))
        while self._arriving and self._arriving[0][0].Test():
            _, source, message = self._arriving.popleft()
            end = 8 + int.from_bytes(message[:8].tobytes(), "little")
            description, _, name = message[8:end].tobytes().decode().partition("\n")
            self.boxes[source, name].append((description, message[end:]))
            self.received[source] += 1
