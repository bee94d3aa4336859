"""Ends a process whose environment hangs. A call that never returns can be given no exception."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from accel_opt.sync.ending import say_last
from accel_opt.sync.waiting import LONGEST_GAP, Stopwatch

_listeners: list[Callable[[BaseException], None]] = []


@contextlib.contextmanager
def on_hang(listener: Callable[[BaseException], None]) -> Iterator[None]:
    """Within this, ``listener`` gets the error, on another thread, just before the process ends."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class Watchdog:
    """``with watchdog:`` goes around calls into environments, and ``feed`` between the calls."""

    def __init__(self, env_id: str, timeout: float) -> None:
        self._id, self.timeout = env_id, timeout
        self._calls, self._caller, self._folder = 0, 0, Path.cwd()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="accel-opt environment watchdog", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        self._calls += 1
        self._caller = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        self._caller = 0

    def feed(self) -> None:
        self._calls += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_watch(self) -> None:
        seen, stopwatch = 0, Stopwatch()
        while not self._closed.wait(LONGEST_GAP / 2):
            caller, calls = self._caller, self._calls
            if not caller or calls != seen:
                seen, stopwatch = calls, Stopwatch()
            elif stopwatch.read() > self.timeout:
                self._end(caller)

    def _end(self, caller: int) -> None:
        error = TimeoutError(
            f"The environment {self._id} has not returned from a call in {self.timeout:g} s. "
            "If it is only slow, raise ACCEL_OPT_TIMEOUT."
        )
        try:
            stack = "".join(traceback.format_stack(sys._current_frames()[caller]))
            say_last(f"an environment hangs here:\n{stack}TimeoutError: {error}")
            os.chdir(self._folder)  # The environment may be in one of its own.
            for listener in _listeners:
                listener(error)
        finally:
            os._exit(1)
