"""Where this process's time goes."""

import time

#: Seconds by activity. A moment counts for the innermost activity alone.
spent = dict.fromkeys(("environment", "inference", "gradient", "compiled", "communication", "waiting", "other"), 0.0)
_current, _since = "other", time.perf_counter()


def switch(activity: str) -> str:
    """Book the time from now on to ``activity``. Returns the one that it replaces."""
    global _current, _since
    now, previous = time.perf_counter(), _current
    spent[previous] += now - _since
    _current, _since = activity, now
    return previous


def move(seconds: float, activity: str) -> None:
    """So much of the present activity's time was really spent on another."""
    spent[_current] -= seconds
    spent[activity] += seconds


def totals() -> dict[str, float]:
    """A copy of ``spent``, up to this moment."""
    switch(_current)
    return dict(spent)


class Activity:
    """``with Activity("waiting"):`` books the time inside. For the main thread only."""

    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer = switch(self._name)

    def __exit__(self, *_: object) -> None:
        switch(self._outer)
