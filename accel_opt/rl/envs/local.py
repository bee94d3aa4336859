"""Gymnasium environments, stepped one after another in this process.

Resetting them here, and not in a Gymnasium vector environment, leaves no autoreset mode to get wrong.
"""

from collections.abc import Sequence

import numpy as np

from accel_opt.rl.envs.interface import Step
from accel_opt.rl.envs.making import adapt, make_env
from accel_opt.rl.settings import EnvSettings


class LocalEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int]) -> None:
        self._envs, self._seeds, self.count = [make_env(settings) for _ in seeds], seeds, len(seeds)
        self.spaces, self._translate = adapt(self._envs[0])

    def reset(self) -> np.ndarray:
        starts = [env.reset(seed=seed)[0] for env, seed in zip(self._envs, self._seeds, strict=True)]
        return np.array(starts, self.spaces.observation_dtype)

    def send(self, actions: np.ndarray) -> None:
        self._actions = actions

    def receive(self) -> Step:
        observations = np.empty((self.count, *self.spaces.observation_shape), self.spaces.observation_dtype)
        rewards, terminated, truncated = np.empty(self.count), np.empty(self.count, bool), np.empty(self.count, bool)
        finals = {}
        for n, (env, action) in enumerate(zip(self._envs, self._actions, strict=True)):
            observations[n], rewards[n], dead, cut, _ = env.step(self._translate(action))
            terminated[n], truncated[n] = dead, cut
            if dead or cut:
                finals[n] = observations[n].copy()
                observations[n] = env.reset()[0]
        return Step(observations, rewards, terminated, truncated, finals, rewards, terminated | truncated)

    def close(self) -> None:
        for env in self._envs:
            env.close()
