"""Counts steps, sets the learning rate by them, and stops a run whose gradients stay non-finite."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from accel_opt import _checks
from accel_opt.graph import compile_function
from accel_opt.graph.library import is_shared, is_variable

logger = logging.getLogger("accel_opt")


class NonFiniteError(FloatingPointError):
    """Too many gradients in a row were NaN or infinite. None of them was applied."""


def _reader(value: Any, name: str) -> Callable[[int], Any]:
    """A number, a scalar variable or a schedule, as a function of the step."""
    if is_variable(value):
        if value.ndim != 0:
            raise ValueError(f"{name} must be a scalar, but {value} has {value.ndim} axes.")
        read = (lambda: value.get_value(borrow=True)) if is_shared(value) else compile_function([], value)
        return lambda step: read()
    if callable(value):
        return value
    number = _checks.real(name, value)
    return lambda step: number


class Progress:
    def __init__(self, learning_rate: Any, patience: int | None) -> None:
        self.steps = self.skipped = self.skipped_in_a_row = 0
        self._patience = None if patience is None else _checks.count("max_nonfinite", patience)
        self._rate, self._multiplier = _reader(learning_rate, "learning_rate"), _reader(1, "lr_mult")
        #: Whether the rate depends on the step.
        self.scheduled = callable(learning_rate) and not is_variable(learning_rate)

    def multiply_by(self, lr_mult: Any) -> None:
        self._multiplier = _reader(lr_mult, "lr_mult")
        self.scheduled |= callable(lr_mult) and not is_variable(lr_mult)

    def rate(self, ahead: int = 0) -> float:
        """The learning rate of the next step that is applied, or of one so many later."""
        step = self.steps + ahead
        if not math.isfinite(rate := float(self._rate(step)) * float(self._multiplier(step))):
            raise ValueError(f"learning_rate times lr_mult is not finite at step {step}: {rate}.")
        return rate

    def rates(self, count: int, dtype: np.dtype) -> np.ndarray:
        return np.array(list(map(self.rate, range(count))) if self.scheduled else [self.rate()] * count, dtype)

    def record(self, norms: Iterable[float]) -> None:
        longest = 0
        for norm in norms:
            if math.isfinite(norm):
                self.steps, self.skipped_in_a_row = self.steps + 1, 0
                continue
            if not self.skipped:
                logger.warning("Skipped step %d: its gradient is not finite. See skipped_steps.", self.steps)
            self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
            longest = max(longest, self.skipped_in_a_row)
        if self._patience and longest >= self._patience:
            raise NonFiniteError(
                f"{longest} gradients in a row were NaN or infinite, and none was applied. Check the inputs and "
                "the loss, or lower the learning rate. max_nonfinite sets this limit."
            )
