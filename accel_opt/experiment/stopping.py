"""Turns signals into requests to stop, which a run honours between two rounds."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

# A wrapper such as `timeout` passes on a signal that its child has had already, within so many seconds.
_ECHO = 0.5


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """A list that SIGINT, SIGTERM and SIGUSR1 are added to. A second SIGINT raises as usual."""
    received: list[int] = []
    first = math.inf

    def note(number: int, _: Any) -> None:
        nonlocal first
        if number == signal.SIGINT:
            first = min(first, time.monotonic())
            if time.monotonic() - first > _ECHO:
                raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
