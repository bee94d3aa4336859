"""Gymnasium environments, stepped one after another in this process.

Resetting them here, and not in a Gymnasium vector environment, leaves no autoreset mode to get wrong. Every
episode has a seed of its own, so that it can be played again.
"""

import math
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from accel_opt.rl.envs.interface import Outcomes, Plans, Step, nth_seed
from accel_opt.rl.envs.making import adapt, make_env
from accel_opt.rl.settings import EnvSettings


class LocalEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int]) -> None:
        self._envs, self._seeds, self.count = [make_env(settings) for _ in seeds], seeds, len(seeds)
        self.spaces, self._translate = adapt(self._envs[0])
        self._seedings = [0] * self.count

    def reset(self) -> np.ndarray:
        return np.array([self._begin(n, 0) for n in range(self.count)], self.spaces.observation_dtype)

    def _begin(self, n: int, seeding: int) -> np.ndarray:
        self._seedings[n] = seeding
        return self._envs[n].reset(seed=nth_seed(self._seeds[n], seeding))[0]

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
                observations[n] = self._begin(n, self._seedings[n] + 1)
        ended = terminated | truncated
        return Step(observations, rewards, terminated, truncated, finals, rewards, ended, ended)

    def retrace(self, plans: Plans) -> Outcomes:
        outcomes = {}
        for n, (seeding, actions) in plans.items():
            observation, score = self._begin(n, seeding), 0.0
            for action in actions:
                observation, reward, dead, cut, _ = self._envs[n].step(self._translate(action))
                score += math.nan if dead or cut else float(reward)
                if dead or cut:
                    break
            outcomes[n] = np.array(observation, self.spaces.observation_dtype), score
        return outcomes

    @property
    def pictures_per_second(self) -> float:
        return self._envs[0].metadata.get("render_fps") or 30

    def picture(self) -> np.ndarray:
        """The first environment as RGB bytes, if it was made with that ``render_mode``."""
        try:
            picture = np.asarray(self._envs[0].render())
        except (NotImplementedError, gym.error.Error) as error:
            raise ValueError(f"The environment cannot draw itself: {error!r}") from error
        if picture.ndim != 3:
            raise ValueError("The environment cannot draw itself: its render() returns no image.")
        return (picture * 255).astype(np.uint8) if picture.dtype.kind == "f" else picture.astype(np.uint8)

    def close(self) -> None:
        for env in self._envs:
            env.close()
