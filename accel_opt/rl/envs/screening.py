"""Keeps NaN and infinity out of a run.

One such reward or observation would stay in a normalizer or a replay, and so in every later checkpoint.
"""

import logging

import numpy as np

#: So many steps in a row with such a value mean that the environment is broken.
PATIENCE = 100
# Agents compute in float32.
_LARGEST = float(np.finfo(np.float32).max)

logger = logging.getLogger("accel_opt")


def zero_unfit(values: np.ndarray) -> bool:
    """Put 0 in place of whatever is not a finite float32. Returns whether there was any."""
    if values.dtype.kind != "f" or np.vdot(values, values) < _LARGEST:  # The quickest look at them all.
        return False
    unfit = ~(np.abs(values) <= _LARGEST)
    values[unfit] = 0
    return bool(unfit.any())


class Screen:
    """Screens the steps of a group of environments, and tells the user."""

    def __init__(self, env_id: str) -> None:
        self._id, self._total, self._in_a_row, self._next_warning = env_id, 0, 0, 1

    def __call__(self, rewards: np.ndarray, *observations: np.ndarray) -> None:
        in_rewards, in_observations = zero_unfit(rewards), sum(map(zero_unfit, observations)) > 0
        if not (in_rewards or in_observations):
            self._in_a_row = 0
            return
        what = ["a reward"] * in_rewards + ["an observation"] * in_observations
        self._in_a_row += 1
        self._total += 1
        fault = f"The environment {self._id} gave {' and '.join(what)} with NaN or infinity"
        if self._in_a_row >= PATIENCE:
            raise FloatingPointError(f"{fault}, {PATIENCE} steps in a row. Fix it, or add a wrapper that does.")
        if self._total == self._next_warning:
            self._next_warning *= 10
            logger.warning("%s. Such values count as 0. Steps with one so far: %d.", fault, self._total)
