"""What a server remembers of its workers."""

import collections
import dataclasses
from typing import Any, Literal

from ..waiting import Stopwatch
from .wire import MessageError, Response

# These bound the server's memory, however often workers come and go.
_MOST_LIVE, _MOST_REMEMBERED = 1024, 4096


@dataclasses.dataclass
class Worker:
    number: int
    heard: float
    state: Literal["live", "finished", "lost"] = "live"
    #: When its connection was last tried, and when it was first found closed.
    probed: float = 0.0
    cut_off: float | None = None
    #: The answer to its latest request, which a repeat of that request gets again.
    response: Response | None = None
    rows: Any = None


class Roster:
    """Workers, by the name of their socket. One that starts anew has a new name, and gets a new number."""

    def __init__(self) -> None:
        self.joined = 0
        #: A server that stood still could not have heard anyone, so that time is no worker's silence.
        self.clock = Stopwatch()
        self._workers: dict[bytes, Worker] = {}
        self._forgotten: collections.Counter[str] = collections.Counter()

    def live(self) -> dict[bytes, Worker]:
        return {name: worker for name, worker in self._workers.items() if worker.state == "live"}

    def count(self, state: str) -> int:
        return self._forgotten[state] + sum(worker.state == state for worker in self._workers.values())

    def join(self, name: bytes) -> None:
        if name in self._workers:
            return
        if self.count("live") >= _MOST_LIVE:
            raise MessageError(f"The server has {_MOST_LIVE} workers, and takes no more.")
        if len(self._workers) >= _MOST_REMEMBERED:
            oldest = next(name for name, worker in self._workers.items() if worker.state != "live")
            self._forgotten[self._workers.pop(oldest).state] += 1
        self._workers[name] = Worker(self.joined, self.clock.read())
        self.joined += 1

    def hear(self, name: bytes) -> Worker:
        """The worker of that name. If it was given up for lost, it is live again."""
        worker = self._workers.get(name)
        if worker is None:
            raise MessageError("The server does not know this worker: it has probably restarted. Restart the worker.")
        worker.heard, worker.cut_off = self.clock.read(), None
        if worker.state == "lost":
            worker.state = "live"
        return worker
