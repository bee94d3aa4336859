"""Lets threads take turns at the shared variables that they have in common, and at no others."""

import contextlib
import itertools
import threading
from collections.abc import Iterable

_numbers = itertools.count()


class Lock:
    """One serves all the variables that first came into use together, so that a call takes few."""

    def __init__(self) -> None:
        self.number, self.held = next(_numbers), threading.RLock()
        #: The threads that have written to these variables' arrays in place.
        self.writers: set[int] = set()


class _Several:
    def __init__(self, locks: list[Lock]) -> None:
        self._locks = locks

    def __enter__(self) -> None:
        with contextlib.ExitStack() as taken:
            for lock in self._locks:
                taken.enter_context(lock.held)
            taken.pop_all()

    def __exit__(self, *_: object) -> None:
        for lock in self._locks:
            lock.held.release()


def together(locks: Iterable[Lock]) -> contextlib.AbstractContextManager[object]:
    """Every thread takes them in the same order, so none can deadlock. It may take them again within."""
    ordered = sorted(set(locks), key=lambda lock: lock.number)
    if len(ordered) > 1:
        return _Several(ordered)
    return ordered[0].held if ordered else contextlib.nullcontext()
