"""Schedules: functions from a step count to a multiplier, constant outside their range.

Any of them, or any function of the step, serves as an optimizer's ``lr_mult``. These also take arrays, and can be
traced by JAX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from accel_opt._count import Count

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
#: The steps since a given one: a number, or an array of numpy or JAX.
_Since: TypeAlias = Callable[[float], Any]


class _Traceable:
    """A formula in ``since`` and ``xp``, which is numpy or jax.numpy."""

    def __init__(self, formula: Callable[[_Since, ModuleType], Any]) -> None:
        self.formula = formula

    def __call__(self, step: Any) -> Any:
        if isinstance(step, int | float | np.integer | np.floating):
            return float(self.formula(lambda begin: step - begin, np))
        if isinstance(step, np.ndarray):
            return self.formula(lambda begin: step - begin, np) + np.zeros(step.shape)
        if isinstance(step, Count):
            return self.formula(step.minus, step.low.__array_namespace__())
        return self.formula(lambda begin: step - float(begin), step.__array_namespace__())


def _is_traceable(schedule: object) -> bool:
    """Another function may read anything, and tracing it would freeze what it read."""
    return isinstance(schedule, _Traceable)


def _of_progress(steps: float, begin: float, formula: Callable[[Any, ModuleType], Any]) -> Schedule:
    """A formula in p, which goes from 0 at ``begin`` to 1 ``steps`` later."""
    _require_positive(steps)
    return _Traceable(lambda since, xp: formula(xp.minimum(xp.maximum(since(begin) / float(steps), 0.0), 1.0), xp))


def _require_positive(steps: float) -> None:
    if not steps > 0:
        raise ValueError(f"A schedule's steps must be positive, not {steps}.")


def constant(value: float = 1.0) -> Schedule:
    """Always ``value``."""
    return _Traceable(lambda since, xp: value)


def piecewise_constant(*, boundaries: Sequence[float], values: Sequence[float]) -> Schedule:
    """``values[0]`` at first, and ``values[i + 1]`` from step ``boundaries[i]`` on."""
    boundaries, values = list(boundaries), list(values)
    if len(values) != len(boundaries) + 1 or boundaries != sorted(set(boundaries)):
        raise ValueError(f"Need rising boundaries and one value more than them, not {boundaries} and {values}.")
    return _Traceable(lambda since, xp: xp.asarray(values, float)[sum(since(edge) >= 0 for edge in boundaries)])


def polynomial(*, steps: float, power: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """end + (start − end)·(1 − p)^power, where p goes from 0 at ``begin`` to 1 ``steps`` later."""
    if not power > 0:
        raise ValueError(f"A polynomial schedule's power must be positive, not {power}.")
    return _of_progress(steps, begin, lambda p, xp: end + (start - end) * (1 - p) ** power)


def linear(*, steps: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """A straight line from ``start`` at step ``begin`` to ``end``, ``steps`` later."""
    return polynomial(steps=steps, power=1, start=start, end=end, begin=begin)


def exponential(*, steps: float, end: float, start: float = 1.0, begin: float = 0) -> Schedule:
    """start·(end/start)^p: a constant ratio per step between the two points."""
    if not (start > 0 and end > 0):
        raise ValueError(f"An exponential schedule needs a positive start and end, not {start} and {end}.")
    return _of_progress(steps, begin, lambda p, xp: start * (end / start) ** p)


def half_life(*, steps: float, start: float = 1.0, begin: float = 0) -> Schedule:
    """``start`` until ``begin``, then halving every ``steps``, without end."""
    _require_positive(steps)
    return _Traceable(lambda since, xp: start * 0.5 ** (xp.maximum(since(begin), 0) / float(steps)))


def cosine(*, steps: float, start: float = 1.0, end: float = 0.0, begin: float = 0) -> Schedule:
    """end + (start − end)·(1 + cos πp)/2."""
    return _of_progress(steps, begin, lambda p, xp: end + (start - end) * (1 + xp.cos(math.pi * p)) / 2)


def warmup(*, steps: float, start: float = 0.0) -> Schedule:
    """A straight line from ``start`` to 1. Join it to a decay with ``product`` or ``minimum``."""
    return linear(steps=steps, start=start, end=1.0)


def _joined(schedules: Sequence[Schedule], ufunc: str) -> Schedule:
    formulas = [schedule.formula for schedule in schedules if isinstance(schedule, _Traceable)]
    if len(formulas) < len(schedules):
        return lambda step: float(functools.reduce(getattr(np, ufunc), [schedule(step) for schedule in schedules]))
    return _Traceable(lambda since, xp: functools.reduce(getattr(xp, ufunc), [f(since, xp) for f in formulas]))


def minimum(first: Schedule, *others: Schedule) -> Schedule:
    """The least of several schedules."""
    return _joined([first, *others], "minimum")


def product(first: Schedule, *others: Schedule) -> Schedule:
    """The product of several schedules."""
    return _joined([first, *others], "multiply")


def __dir__() -> list[str]:
    return __all__
