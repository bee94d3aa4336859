"""Waits that end: each one watches a deadline, and notices a rank that has left the job."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .post import Post

_DEFAULT_TIMEOUT = 600.0
# A wait yields its core for this many seconds, for the sake of latency, and sleeps from then on.
SPIN = 0.02
_NAP = 0.0005
# Waits look at the clock at least twice in this many seconds, so a longer gap means that the process stood still.
LONGEST_GAP = 1.0
# What starting or ending a process may take beyond the time-out, which tests and impatient users set low.
_START_UP = 30.0
_GOODBYE = 0
SAME_CALLS = "Every rank must make the same calls in the same order."


class RankError(RuntimeError):
    """Another rank left, fell silent, or disagrees with this one, so the job cannot go on."""


def timeout_seconds() -> float:
    text = os.environ.get("ACCEL_OPT_TIMEOUT", "")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"ACCEL_OPT_TIMEOUT must be a positive number of seconds, not {text!r}.")
    return seconds


def start_up_seconds() -> float:
    """The time-out for a wait that includes the start or the end of another process."""
    return timeout_seconds() + _START_UP


class Stopwatch:
    """Seconds waited, without those in which this process was suspended, as by Ctrl-Z or Slurm, with its peers."""

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, LONGEST_GAP)
        return self._seconds


def poll(done: Callable[[], Any], timeout: float, check: Callable[[], None] = lambda: None) -> bool:
    """Call ``done`` until it is true, or return False after ``timeout`` seconds. ``check`` may raise."""
    start, stopwatch = time.monotonic(), None
    while not done():
        if time.monotonic() - start < SPIN:
            os.sched_yield()
        elif (stopwatch := stopwatch or Stopwatch()).read() > timeout:
            return False
        else:
            check()
            time.sleep(_NAP)
    return True


class Watch:
    """Waits on MPI requests by polling, since a blocking call hears of neither signals nor lost ranks.

    A rank says goodbye as it exits, with the number of collectives that it has completed. That tells a
    rank that is still in the last collective apart from one that waits for a collective too many. It
    also tells how many messages it has posted, since the goodbye may overtake them.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self.timeout = timeout_seconds()
        self._comm = comm
        self._completed = 0
        self._abandoned: list[Any] = []
        self.post = Post(mpi, comm)
        #: Each returns something that changes while other ranks get on with asynchronous work.
        self.activities: list[Callable[[], Any]] = []
        self._counts = np.zeros((comm.size, 2), np.int64)
        others = [rank for rank in range(comm.size) if rank != comm.rank]
        self._goodbyes = {rank: comm.Irecv(self._counts[rank], rank, _GOODBYE) for rank in others}

    def has_left(self, rank: int) -> bool:
        return rank in self._goodbyes and self._goodbyes[rank].Test()

    def has_posted_its_last(self, rank: int) -> bool:
        return self.has_left(rank) and self.post.received[rank] == self._counts[rank, 1]

    def wait(self, done: Callable[[], Any], check: Callable[[], None]) -> bool:
        """Like ``poll``, but the time-out starts anew whenever one of the ``activities`` has moved."""
        if not self.activities:
            return poll(done, self.timeout, check)
        seen, idle = None, 0
        while not poll(done, self.timeout / 10, check):
            now = [activity() for activity in self.activities]
            seen, idle = now, idle + 1 if now == seen else 0
            if idle == 10:
                return False
        return True

    def require_everyone(self, operation: str) -> None:
        """Raise if a rank has left without taking part in the collective that this one is in."""
        for rank in self._goodbyes:
            if self.has_left(rank) and self._counts[rank, 0] <= self._completed:
                raise RankError(f"rank {rank} exited while rank {self._comm.rank} waited for it in {operation}.")

    def until(self, done: Callable[[], Any], operation: str) -> None:
        """One wait within a collective. Ranks may differ in how many they have; each calls ``complete`` once."""
        if not self.wait(done, lambda: self.require_everyone(operation)):
            raise self.timed_out(operation)

    def finish(self, request: Any, operation: str, *outputs: Any) -> None:
        """Wait for a request within a collective. ``outputs`` are what MPI writes to besides its buffers."""
        try:
            self.until(request.Test, operation)
        except BaseException:
            self.abandon(request, *outputs)
            raise

    def abandon(self, *live: Any) -> None:
        """Keep a request for good. MPI cannot cancel a collective, and only the request keeps its buffers alive."""
        self._abandoned += live

    def complete(self) -> None:
        self._completed += 1

    def collective(self, request: Any, operation: str) -> None:
        self.finish(request, operation)
        self.complete()

    def timed_out(self, operation: str, hint: str = SAME_CALLS) -> RankError:
        return RankError(
            f"rank {self._comm.rank} timed out after {self.timeout:g} s in {operation}. {hint} "
            "If the others are only slow, raise ACCEL_OPT_TIMEOUT."
        )

    def say_goodbye(self) -> None:
        """Tell the others, and stay until they are done: they may rightly have work of their own left."""
        counts = {rank: np.array([self._completed, self.post.sent[rank]], np.int64) for rank in self._goodbyes}
        requests = [self._comm.Isend(count, rank, _GOODBYE) for rank, count in counts.items()]

        def all_done() -> bool:
            self.post.collect()  # MPI cannot end with a message that nobody took.
            told = all(request.Test() for request in requests) and not any(map(self.post.backlog, counts))
            return told and all(map(self.has_posted_its_last, counts))

        poll(all_done, math.inf)
