"""Those who follow a run, and may stop it: signals, a display and a callback."""

from collections.abc import Callable

import numpy as np

from accel_opt.experiment import borrowing
from accel_opt.experiment.metrics import Clock
from accel_opt.experiment.run_folder import Record

#: It gets each row of the log, and stops the run by returning False.
Callback = Callable[[Record], object]


def pausing_at(steps: int | None) -> Callback | None:
    """One that stops a run at its first row from so many steps on."""
    return None if steps is None else lambda row: row["steps"] < steps


class Audience:
    """The time for which a run gives way, to its callback or to another thread's run, is not on its ``clock``."""

    def __init__(
        self, signals: list[int], show: Callable[[Record], None], callback: Callback | None, clock: Clock
    ) -> None:
        self._signals, self._show, self.callback, self._clock = signals, show, callback, clock
        self._has_had_enough = False
        #: What the callback raised. It waits until the run is saved.
        self.error: BaseException | None = None

    def interrupts(self) -> bool:
        """Whether an evaluation must end too."""
        return bool(self._signals or self.error)

    @property
    def wants_a_stop(self) -> bool:
        return self._has_had_enough or self.interrupts()

    def tell(self, row: Record) -> None:
        if self.callback and not (self._has_had_enough or self.error):
            with self._clock.paused(), borrowing.giving_way():
                try:
                    answer = self.callback(dict(row))
                    self._has_had_enough = isinstance(answer, bool | np.bool_) and not answer
                except BaseException as error:
                    self.error = error
        self._show(row)

    def give_way(self) -> None:
        if borrowing.others_wait():
            with self._clock.paused(), borrowing.giving_way():
                pass
