"""Periods on a count that moves in jumps."""

from typing import TypeVar

import numpy as np

_Count = TypeVar("_Count", int, np.ndarray)


def periods_passed(before: _Count, after: _Count, period: int) -> _Count:
    """How many multiples of ``period`` the count has passed. It may never be equal to any of them."""
    return after // period - before // period
