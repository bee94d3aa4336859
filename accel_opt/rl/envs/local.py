"""Gymnasium environments, stepped one after another in this process.

Resetting them here, and not in a Gymnasium vector environment, leaves no autoreset mode to get wrong. Every
episode has a seed of its own, so that it can be played again.
"""

import contextlib
import math
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.interface import Outcomes, Plans, Step, nth_seed
from accel_opt.rl.envs.making import has_time_limit, make_env
from accel_opt.rl.envs.watchdog import Watchdog
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.waiting import start_up_seconds, timeout_seconds


class LocalEnvs:
    """If ``watched``, an environment that hangs ends this process."""

    def __init__(self, settings: EnvSettings, seeds: Sequence[int], *, watched: bool = True) -> None:
        patience = start_up_seconds() if watched else math.inf
        self._seeds, self.count, self._seedings = seeds, len(seeds), [0] * len(seeds)
        self._watchdog = Watchdog(settings.id, patience)
        self._envs: list[gym.Env] = []
        try:
            for _ in seeds:
                with self._watchdog:
                    self._envs.append(make_env(settings))
            self.spaces, self._translate = adapt(self._envs[0])
            self.time_limited = has_time_limit(self._envs[0])
        except BaseException:
            self.close()
            raise
        if watched:
            self._watchdog.timeout = timeout_seconds()

    def reset(self) -> np.ndarray:
        with self._watchdog:
            return np.array([self._begin(n, 0) for n in range(self.count)], self.spaces.observation_dtype)

    def _begin(self, n: int, seeding: int) -> np.ndarray:
        self._seedings[n] = seeding
        self._watchdog.feed()
        return self._envs[n].reset(seed=nth_seed(self._seeds[n], seeding))[0]

    def send(self, actions: np.ndarray) -> None:
        self._actions = actions

    def receive(self) -> Step:
        observations = np.empty((self.count, *self.spaces.observation_shape), self.spaces.observation_dtype)
        rewards, terminated, truncated = np.empty(self.count), np.empty(self.count, bool), np.empty(self.count, bool)
        finals = {}
        with self._watchdog:
            for n, (env, action) in enumerate(zip(self._envs, self._actions, strict=True)):
                self._watchdog.feed()
                observations[n], rewards[n], dead, cut, _ = env.step(self._translate(action))
                terminated[n], truncated[n] = dead, cut
                if dead or cut:
                    finals[n] = observations[n].copy()
                    observations[n] = self._begin(n, self._seedings[n] + 1)
        ended = terminated | truncated
        return Step(observations, rewards, terminated, truncated, finals, rewards, ended, ended)

    def retrace(self, plans: Plans) -> Outcomes:
        with self._watchdog:
            return {n: self._follow(n, *plan) for n, plan in plans.items()}

    def _follow(self, n: int, seeding: int, actions: np.ndarray) -> tuple[np.ndarray, float]:
        observation, rewards, ended = self._begin(n, seeding), np.zeros(len(actions)), False
        for t, action in enumerate(actions):
            self._watchdog.feed()
            observation, rewards[t], dead, cut, _ = self._envs[n].step(self._translate(action))
            if ended := dead or cut:
                break
        observation = np.array(observation, self.spaces.observation_dtype)
        return observation, math.nan if ended else float(rewards.sum())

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
        with contextlib.closing(self._watchdog), self._watchdog:
            for env in self._envs:
                env.close()
