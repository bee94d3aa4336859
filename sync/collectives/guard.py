"""Lets Python code that a compiled program calls fail, and be interrupted, without harm to the program."""

# `signal` wraps it in conversions to enums, which would take a tenth of a small step.
import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Guard:
    """An exception that leaves a callback costs the program its donated arrays. So within ``watching`` none does.

    It is kept for ``raise_failure``. Signal handlers raise too, and Python would run them as the callback begins; they
    are held back until it can catch what they raise.
    """

    def __init__(self) -> None:
        self._failure: BaseException | None = None
        self._watched = self._catching = False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: list[int] = []

    def attempt(self, body: Callable[..., None], *arguments: object) -> bool:
        """Whether it went well. After a failure nothing more is called."""
        if self._failure:
            return False
        try:
            try:
                self._catching = threading.current_thread() is threading.main_thread()
                if self._catching:
                    self._deliver()
                body(*arguments)
            finally:
                self._catching = False
        except BaseException as error:
            if not self._watched:  # The program is the user's own, who may never look at the fault.
                raise
            self._failure = error
        return not self._failure

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._held.append(number)
        if self._catching:
            self._deliver()

    def _deliver(self) -> None:
        while self._held:
            number = self._held.pop(0)
            self._handlers[number](number, None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}
        try:
            for number in self._handlers:
                _signal.signal(number, self._receive)
            self._watched = True
            yield
        finally:
            self._watched = False
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
            self._deliver()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
