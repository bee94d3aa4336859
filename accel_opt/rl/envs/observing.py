"""From what a Gymnasium environment returns to an agent's observations, and to the numbers that it reports."""

import contextlib
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from accel_opt.rl.envs import masks
from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.interface import Report
from accel_opt.rl.envs.screening import LARGEST, UnfitValueError
from accel_opt.rl.settings import EnvSettings


class Observer:
    """``info`` is that of a reset, which shows whether there is an action mask in it."""

    def __init__(self, env: gym.Env, settings: EnvSettings, info: object) -> None:
        self._space, self._is_box = env.observation_space, isinstance(env.observation_space, Box)
        self._reads_info = settings.mask_actions is not False and not masks.has_mask(self._space)
        self._adds_mask = self._reads_info and masks.mask_in(info) is not None
        self.spaces = adapt(env, settings, adds_mask=self._adds_mask)
        self._mask = self.spaces.mask

    def __call__(self, observation: np.ndarray, info: object, *, ended: bool = False) -> np.ndarray:
        """The array is yet to be cast to the agent's dtype."""
        if not self._is_box:
            observation = np.asarray(gym.spaces.flatten(self._space, observation))
        if self._adds_mask:
            observation = np.concatenate([np.ravel(observation), self._given(masks.mask_in(info), ended=ended)])
        elif self._reads_info and type(info) is dict and info.get(masks.MASK) is not None:
            why = "its first reset did not give. Give one there too, or set env.mask_actions=false"
            raise UnfitValueError("an action mask", why)
        if self._mask:
            masks.check(observation[self._mask], self.spaces, ended=ended)
        return observation

    def _given(self, mask: object, *, ended: bool) -> np.ndarray:
        if mask is not None:
            return masks.as_vector(mask, self.spaces)
        if not ended:
            raise UnfitValueError("no action mask", "every step and reset must give once the first reset has")
        return np.ones(self.spaces.action_size, bool)


def reported(info: object) -> Report:
    """The finite numbers and the booleans in it, by name."""
    report = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        with contextlib.suppress(Exception):  # It may be anything, such as a tensor that numpy cannot read.
            if isinstance(value, int | float) or value.shape in ((), (1,)):
                array = np.asarray(value)
                if array.dtype.kind in "biuf" and abs(array.item()) <= LARGEST and is_figure(name):
                    report[str(name)] = float(array.item())
    return report


def is_figure(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name != masks.MASK
