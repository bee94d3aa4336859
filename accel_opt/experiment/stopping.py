"""Turns signals into requests to stop, which a run honours between two rounds and a sweep passes on to its trials."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

#: A wrapper such as `timeout` passes on a signal that its child has had already, within so many seconds.
ECHO_SECONDS = 0.5
#: The exit status of a run or a sweep that was stopped.
INTERRUPTED = 130


@contextlib.contextmanager
def stop_requests(*, interruptible: bool = True) -> Iterator[list[int]]:
    """A list that SIGINT, SIGTERM, SIGUSR1 and SIGHUP are added to. Under nohup, a closed terminal is still ignored.

    If ``interruptible``, a second SIGINT raises as usual. Signals reach only the main thread.
    """
    received: list[int] = []
    first = math.inf

    def note(number: int, _: Any) -> None:
        nonlocal first
        if interruptible and number == signal.SIGINT:
            first = min(first, time.monotonic())
            if time.monotonic() - first > ECHO_SECONDS:
                raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    # A handler that was not set from Python could not be put back.
    numbers = [number for number in numbers if signal.getsignal(number) is not None and _on_main_thread()]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def pass_on(numbers: Sequence[int], outcome: str) -> None:
    """Give the program's own handlers the signals that were held back. Without one, raise KeyboardInterrupt."""
    for number in numbers:
        handler = signal.getsignal(number)
        if not (callable(handler) and _on_main_thread()) or handler is signal.default_int_handler:
            raise KeyboardInterrupt(f"{signal.Signals(number).name}. {outcome}")
        signal.raise_signal(number)
