"""Finds NaN and infinity in what environments give, before a policy, a normalizer or a replay sees it."""

import dataclasses

import numpy as np

from accel_opt.rl.envs.interface import Step
from accel_opt.rl.faults import UnfitError, unfit_error

# Agents compute in float32.
_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class UnfitValueError(FloatingPointError):
    """Where a sampler met such a value. Its caller knows what the environment and the step are called."""

    env: int
    #: The steps that each environment had taken in this call.
    time: int
    is_observation: bool
    value: float

    def named(self, who: str, step: int) -> UnfitError:
        return unfit_error(who, is_observation=self.is_observation, value=self.value, step=step)


def screen(values: np.ndarray, first_env: int, time: int, *, is_observation: bool) -> None:
    """``values`` has a row for each environment."""
    if values.dtype.kind != "f" or np.vdot(values, values) < _LARGEST:  # The quickest look at them all.
        return
    for place in np.argwhere(~(np.abs(values) <= _LARGEST)):
        raise UnfitValueError(first_env + int(place[0]), time, is_observation, float(values[tuple(place)]))


def screen_step(step: Step, first_env: int, time: int) -> None:
    screen(step.rewards, first_env, time, is_observation=False)
    for env in sorted(step.finals):
        screen(step.finals[env][None], first_env + env, time, is_observation=True)
    screen(step.observations, first_env, time, is_observation=True)
