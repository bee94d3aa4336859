"""Finds NaN and infinity in what environments give, before a policy, a normalizer or a replay sees it."""

import dataclasses

import numpy as np

from accel_opt.rl.envs.interface import Step
from accel_opt.rl.faults import UnfitError, not_finite, unfit_message

# Agents compute in float32.
LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class UnfitValueError(UnfitError):
    """Where a sampler met a value that it cannot take. Its caller knows what the environment and the step are called.

    Each who passes it on adds what it knows of the place.
    """

    what: str
    why: str
    env: int = 0
    #: The steps that each environment had taken in this call.
    time: int = 0

    def __str__(self) -> str:
        return f"An environment gave {self.what}, which {self.why}."

    def named(self, who: str, step: int) -> UnfitError:
        return UnfitError(unfit_message(who, self.what, self.why, step))


def screen(values: np.ndarray, first_env: int = 0, *, is_observation: bool) -> None:
    """``values`` has a row for each environment."""
    if values.dtype.kind != "f" or np.vdot(values, values) < LARGEST:  # The quickest look at them all.
        return
    for place in np.argwhere(~(np.abs(values) <= LARGEST)):
        what, why = not_finite(float(values[tuple(place)]), is_observation=is_observation)
        raise UnfitValueError(what, why, first_env + int(place[0]))


def screen_step(step: Step) -> None:
    screen(step.rewards, is_observation=False)
    for env in sorted(step.finals):
        screen(step.finals[env][None], env, is_observation=True)
    screen(step.observations, is_observation=True)
