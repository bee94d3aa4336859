"""An optimizer's counts of steps, and the learning rate that follows from them."""

import logging
import math
from collections.abc import Callable, Iterable

import numpy as np

from accel_opt import _checks
from accel_opt.graph import compile_function
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.residency import Container
from accel_opt.graph.walk import roots
from accel_opt.schedules import Schedule

logger = logging.getLogger("accel_opt")

#: A number, a scalar variable or a schedule.
Factor = float | Variable | Schedule


def _reader(value: Factor, name: str) -> Callable[[int], float]:
    if is_variable(value):
        variable: Variable = value
        if variable.ndim != 0:
            raise ValueError(f"{name} must be a scalar, but {variable} has {variable.ndim} axes.")
        read = (lambda: variable.get_value(borrow=True)) if is_shared(variable) else compile_function([], variable)
        return lambda step: read()
    if callable(value):
        return value
    number = _checks.real(name, value)
    return lambda step: number


class Progress:
    def __init__(self, learning_rate: Factor, patience: int | None) -> None:
        self.steps = self.skipped = self.skipped_in_a_row = 0
        self.patience = None if patience is None else _checks.count("max_nonfinite", patience)
        #: The rate is their product.
        self.factors = [learning_rate, 1]
        self._readers = [_reader(learning_rate, "learning_rate"), _reader(1, "lr_mult")]
        #: Whether the rate depends on the step.
        self.scheduled = callable(learning_rate) and not is_variable(learning_rate)

    def multiply_by(self, lr_mult: Factor) -> None:
        self.factors[1], self._readers[1] = lr_mult, _reader(lr_mult, "lr_mult")
        self.scheduled |= callable(lr_mult) and not is_variable(lr_mult)

    def require_unchanged_by(self, updated: Iterable[Variable]) -> None:
        """The rates of a run of steps are read before the first."""
        read = {Container.of(root) for root in roots(list(filter(is_variable, self.factors)))}
        for variable in updated:
            if Container.of(variable) in read:
                raise ValueError(
                    f"updates changes {variable}, from which the learning rate is read between calls. "
                    "Pass a schedule as lr_mult, or set it with set_value."
                )

    def fix(self, rate: float) -> None:
        """Take this rate from now on."""
        self.factors, self._readers, self.scheduled = [rate, 1], [lambda step: rate, lambda step: 1], False

    def rate(self, ahead: int = 0) -> float:
        """The learning rate of the next step that is applied, or of one so many later."""
        step = self.steps + ahead
        if not math.isfinite(rate := float(self._readers[0](step)) * float(self._readers[1](step))):
            raise ValueError(f"learning_rate times lr_mult is not finite at step {step}: {rate}.")
        return rate

    def rates(self, count: int, dtype: np.dtype) -> np.ndarray:
        return np.array(list(map(self.rate, range(count))) if self.scheduled else [self.rate()] * count, dtype)

    def advance(self, steps: int, skipped: int, in_a_row: int) -> None:
        """Add so many updates, and so many gradients that were not finite."""
        self.note_skipped(self.skipped + skipped, self.steps)
        self.steps, self.skipped_in_a_row = self.steps + steps, in_a_row

    def note_skipped(self, total: int, steps: int) -> None:
        if total and not self.skipped:
            logger.warning("Skipped a step near %d: its gradient is not finite. See skipped_steps.", steps)
        self.skipped = total
