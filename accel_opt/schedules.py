"""Schedules: functions from a step count to a multiplier, constant outside their range.

Any of them, or any function of the step, serves as an optimizer's ``lr_mult``.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

__all__ = [
    "Schedule",
    "constant",
    "cosine",
    "exponential",
    "half_life",
    "linear",
    "minimum",
    "piecewise_constant",
    "polynomial",
    "product",
    "warmup",
]

Schedule: TypeAlias = Callable[[float], float]


def _progress(steps: float, begin: float) -> Schedule:
    if not steps > 0:
        raise ValueError(f"A schedule's steps must be positive, not {steps}.")
    return lambda step: min(max((step - begin) / steps, 0.0), 1.0)


def constant(value: float = 1.0) -> Schedule:
    """Always ``value``."""
    return lambda step: value


def piecewise_constant(*, boundaries: Sequence[float], values: Sequence[float]) -> Schedule:
    """``values[0]`` at first, and ``values[i + 1]`` from step ``boundaries[i]`` on."""
    boundaries, values = list(boundaries), list(values)
    if len(values) != len(boundaries) + 1 or boundaries != sorted(set(boundaries)):
        raise ValueError(f"Need rising boundaries and one value more than them, not {boundaries} and {values}.")
    return lambda step: values[bisect.bisect_right(boundaries, step)]


def polynomial(*, steps: float, power: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """end + (start − end)·(1 − p)^power, where p goes from 0 at ``begin`` to 1 ``steps`` later."""
    if not power > 0:
        raise ValueError(f"A polynomial schedule's power must be positive, not {power}.")
    progress = _progress(steps, begin)
    return lambda step: end + (start - end) * (1 - progress(step)) ** power


def linear(*, steps: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """A straight line from ``start`` at step ``begin`` to ``end``, ``steps`` later."""
    return polynomial(steps=steps, power=1, start=start, end=end, begin=begin)


def exponential(*, steps: float, end: float, start: float = 1.0, begin: float = 0) -> Schedule:
    """start·(end/start)^p: a constant ratio per step between the two points."""
    if not (start > 0 and end > 0):
        raise ValueError(f"An exponential schedule needs a positive start and end, not {start} and {end}.")
    progress = _progress(steps, begin)
    return lambda step: start * (end / start) ** progress(step)


def half_life(*, steps: float, start: float = 1.0, begin: float = 0) -> Schedule:
    """``start`` until ``begin``, then halving every ``steps``, without end."""
    _progress(steps, begin)
    return lambda step: start * 0.5 ** (max(step - begin, 0) / steps)


def cosine(*, steps: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """end + (start − end)·(1 + cos πp)/2."""
    progress = _progress(steps, begin)
    return lambda step: end + (start - end) * (1 + math.cos(math.pi * progress(step))) / 2


def warmup(*, steps: float, start: float = 0.0) -> Schedule:
    """A straight line from ``start`` to 1. Join it to a decay with ``product`` or ``minimum``."""
    return linear(steps=steps, start=start, end=1.0)


def minimum(first: Schedule, *others: Schedule) -> Schedule:
    """The least of several schedules."""
    return lambda step: min(schedule(step) for schedule in (first, *others))


def product(first: Schedule, *others: Schedule) -> Schedule:
    """The product of several schedules."""
    return lambda step: math.prod(schedule(step) for schedule in (first, *others))


def __dir__() -> list[str]:
    return __all__
