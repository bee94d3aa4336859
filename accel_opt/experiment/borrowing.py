"""What a run borrows of the process that calls it, and gives back: the path, the cores and JAX's settings.

A process has each of these only once, and so it has the global generators and the working folder that environments
use. So runs in several threads take turns, and only the one whose turn it is has its settings in place.
"""

import collections
import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from accel_opt.experiment import compile_cache
from accel_opt.experiment.config import ConfigError
from accel_opt.sync import placement, world

_SETTINGS = ("jax_platforms", "jax_default_device", *compile_cache.SETTINGS)


def _settings() -> dict[str, Any]:
    return {name: jax.config.values[name] for name in _SETTINGS}


def _put_in_place(settings: dict[str, Any]) -> None:
    changed = [name for name, value in _settings().items() if value != settings[name]]
    for name in changed:
        jax.config.update(name, settings[name])
    if not set(changed).isdisjoint(compile_cache.SETTINGS):
        reset_cache()


class _Turns:
    """In the order of asking. A plain lock would go back to the thread that has just released it."""

    def __init__(self) -> None:
        self._moved = threading.Condition()
        self.queue: collections.deque[int] = collections.deque()
        #: The settings that the first in the queue found.
        self._found: dict[str, Any] = {}

    @property
    def is_mine(self) -> bool:
        with self._moved:
            return bool(self.queue) and self.queue[0] == threading.get_ident()

    def take(self) -> None:
        with self._moved:
            self.queue.append(threading.get_ident())
            try:
                self._moved.wait_for(lambda: self.is_mine)
            except BaseException:
                self._leave()
                raise
            self._found = _settings()

    def give(self) -> None:
        with self._moved:
            if self.is_mine:  # It is not, if Ctrl-C ended the wait for it.
                _put_in_place(self._found)
                self._leave()

    def _leave(self) -> None:
        self.queue.remove(threading.get_ident())
        self._moved.notify_all()


_turns = _Turns()
#: The thread of each run that is under way.
_threads: list[int] = []


def others_wait() -> bool:
    return len(_turns.queue) > 1


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """Within this the process is its caller's again, and other threads' runs may go on."""
    if not _turns.is_mine:
        yield
        return
    own = _settings()
    _turns.give()
    try:
        yield
    finally:
        _turns.take()
        _put_in_place(own)


@contextlib.contextmanager
def working_folder_on_path() -> Iterator[None]:
    """A config may name modules there. It comes last, so that no file there hides one that we need."""
    sys.path.append(here := str(Path.cwd()))
    importlib.invalidate_caches()  # A notebook may have written the module a moment ago.
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            del sys.path[-1 - sys.path[::-1].index(here)]


@functools.cache
def _cores_of_this_rank() -> list[int]:
    world()  # Its first call deals them out.
    return placement.allowed_cores()


@contextlib.contextmanager
def borrowed_process() -> Iterator[None]:
    """Around a whole run."""
    with contextlib.ExitStack() as stack:
        if not _turns.is_mine:
            _turns.take()
            stack.callback(_turns.give)
        found, own = placement.allowed_cores(), _cores_of_this_rank()
        if world().size > 1:
            if set(_threads) - {threading.get_ident()}:
                raise ConfigError("Under mpirun only one thread may train at a time, or the ranks' messages would mix.")
            placement.pin(own)
            stack.callback(placement.pin, found)
        # The world would otherwise take its device to be JAX's default still.
        stack.callback(setattr, world(), "_device", world()._device)
        _threads.append(threading.get_ident())
        stack.callback(_threads.remove, threading.get_ident())
        yield
