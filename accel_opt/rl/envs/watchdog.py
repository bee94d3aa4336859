"""Notices an environment that hangs. It ends the process, which is the only sure way; or else it raises in the call."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from accel_opt.sync import launcher
from accel_opt.sync.ending import say_last
from accel_opt.sync.waiting import LONGEST_GAP, Stopwatch

_listeners: list[Callable[[BaseException], None]] = []
#: An entry for each ``sparing_the_process`` that is under way.
_sparing: list[None] = []
# It wakes the main thread from a system call. By default it is ignored, so a late one does no harm.
_WAKE = signal.SIGURG


class _Hung(BaseException):
    """No Exception, which an environment that waits for its simulator might catch to try again."""


def _wake(*_: object) -> None:
    """Python raises a thread's pending exception as soon as that runs any of its code, such as this."""


@contextlib.contextmanager
def sparing_the_process() -> Iterator[None]:
    """Within this, a call that hangs in a lone process raises TimeoutError, if Python can interrupt it."""
    with contextlib.ExitStack() as stack:
        if not launcher.needs_mpi():
            _sparing.append(None)
            stack.callback(_sparing.pop)
            if threading.current_thread() is threading.main_thread() and signal.getsignal(_WAKE) == signal.SIG_DFL:
                stack.callback(signal.signal, _WAKE, signal.signal(_WAKE, _wake))
        yield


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

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._caller = 0
        if kind is _Hung:
            raise self._error() from error

    def feed(self) -> None:
        self._calls += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_watch(self) -> None:
        seen, stopwatch, interrupted = 0, Stopwatch(), False
        while not self._closed.wait(LONGEST_GAP / 2):
            caller, calls = self._caller, self._calls
            if not caller or calls != seen:
                seen, stopwatch, interrupted = calls, Stopwatch(), False
            elif stopwatch.read() > self.timeout:
                # A script must not wait for ever. At a prompt or in a notebook, someone has other work to lose.
                if not _sparing or (interrupted and not hasattr(sys, "ps1")):
                    self._end(caller)
                self._interrupt(caller)
                stopwatch, interrupted = Stopwatch(), True

    def _error(self) -> TimeoutError:
        return TimeoutError(
            f"The environment {self._id} has not returned from a call in {self.timeout:g} s. "
            "If it is only slow, raise ACCEL_OPT_TIMEOUT."
        )

    def _show(self, caller: int) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[caller]))
        say_last(f"an environment hangs here:\n{stack}TimeoutError: {self._error()}")

    def _interrupt(self, caller: int) -> None:
        """Native code, and off the main thread a system call, get the exception only once they return."""
        calls = self._calls
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(caller), ctypes.py_object(_Hung))
        if caller == threading.main_thread().ident and signal.getsignal(_WAKE) is _wake:
            signal.pthread_kill(caller, _WAKE)
        if not self._closed.wait(LONGEST_GAP) and (self._caller, self._calls) == (caller, calls):
            self._show(caller)

    def _end(self, caller: int) -> None:
        try:
            self._show(caller)
            os.chdir(self._folder)  # The environment may be in one of its own.
            for listener in _listeners:
                listener(self._error())
        finally:
            os._exit(1)
