"""Gymnasium environments, stepped one after another in this process.

Resetting them here, and not in a Gymnasium vector environment, leaves no autoreset mode to get wrong. Every
episode has a seed of its own, so that it can be played again.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np

from accel_opt import _user_code
from accel_opt.rl.envs.actions import translation
from accel_opt.rl.envs.contract import as_reward
from accel_opt.rl.envs.interface import Outcome, Outcomes, Plans, Step, nth_seed
from accel_opt.rl.envs.isolation import Isolated, keeping_globals
from accel_opt.rl.envs.making import has_time_limit, is_self_contained, make_env
from accel_opt.rl.envs.observing import Observer, reported
from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.envs.watchdog import Watchdog
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.waiting import Stopwatch, start_up_seconds, timeout_seconds

# After this share of the time allowed, the pace so far tells whether the rest can be played in it.
_SAMPLE = 1 / 30


class LocalEnvs:
    """A watchdog notices an environment that hangs; unless another process does, which ``beat`` then reassures.

    With ``once``, an environment stands still after its first episode.
    """

    def __init__(
        self, settings: EnvSettings, seeds: Sequence[int], beat: Callable[[], None] | None = None, *, once: bool = False
    ) -> None:
        #: The observation of each that stands still.
        self._once, self._over = once, dict[int, np.ndarray]()
        self._seeds, self.count, self._seedings = seeds, len(seeds), [0] * len(seeds)
        self._resume_seconds = settings.resume_seconds or math.inf
        make, isolated = functools.partial(make_env, settings), not is_self_contained(settings)
        self._keeping_globals = keeping_globals if isolated else contextlib.nullcontext
        self._watchdog = Watchdog(settings.id, math.inf if beat else start_up_seconds())
        self._beat = beat or self._watchdog.feed
        self._envs: list[gym.Env] = []
        try:
            for seed in seeds:
                with self._watchdog, self._keeping_globals():
                    self._envs.append(Isolated(make, seed, _user_code.folder_of(settings.id)) if isolated else make())
            if not beat:
                self._watchdog.timeout = timeout_seconds()
            with self._watchdog, self._keeping_globals():
                #: The first episode begins here already, since only a reset shows whether there is an action mask.
                self._begun: tuple[np.ndarray, object] | None = self._envs[0].reset(seed=seeds[0])
            self._observe = Observer(self._envs[0], settings, self._begun[1])
            self.spaces, self.time_limited = self._observe.spaces, has_time_limit(self._envs[0])
            self._translate = translation(self.spaces)
        except BaseException:
            self.close()
            raise

    def _no_observations(self) -> np.ndarray:
        return np.empty((self.count, *self.spaces.observation_shape), self.spaces.observation_dtype)

    def reset(self) -> np.ndarray:
        observations = self._no_observations()
        with self._watchdog, self._keeping_globals():
            for n in range(self.count):
                observations[n] = self._begin(n, 0)
        return observations

    def _begin(self, n: int, seeding: int) -> np.ndarray:
        self._seedings[n] = seeding
        begun, self._begun = self._begun if n == seeding == 0 else None, None
        self._beat()
        try:
            return self._observe(*begun or self._envs[n].reset(seed=nth_seed(self._seeds[n], seeding)))
        except UnfitValueError as found:
            found.env = n
            raise

    def _step(self, n: int, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, object]:
        self._beat()
        try:
            observation, reward, dead, cut, info = self._envs[n].step(self._translate(action))
            reward = reward if isinstance(reward, float | int) else as_reward(reward)
            observation = self._observe(observation, info, ended=bool(dead or cut))
        except UnfitValueError as found:
            found.env = n
            raise
        return observation, reward, bool(dead), bool(cut), info

    def step(self, actions: np.ndarray) -> Step:
        observations, finals, reports = self._no_observations(), {}, {}
        rewards, terminated, truncated = np.empty(self.count), np.empty(self.count, bool), np.empty(self.count, bool)
        with self._watchdog, self._keeping_globals():
            for n, action in enumerate(actions):
                if n in self._over:
                    observations[n], rewards[n], terminated[n], truncated[n] = self._over[n], 0, False, False
                    continue
                observations[n], rewards[n], dead, cut, info = self._step(n, action)
                terminated[n], truncated[n] = dead, cut
                if dead or cut:
                    finals[n] = observations[n].copy()
                    if report := reported(info):
                        reports[n] = report
                    observations[n] = self._begin(n, self._seedings[n] + 1)
                    if self._once:
                        self._over[n] = observations[n].copy()
        ended = terminated | truncated
        return Step(observations, rewards, terminated, truncated, finals, rewards, ended, ended, reports)

    def retrace(self, plans: Plans) -> Outcomes:
        """The shortest first, so that as many as possible come back in the time allowed."""
        stopwatch, order = Stopwatch(), sorted(plans, key=lambda n: len(plans[n][1]))
        with self._watchdog, self._keeping_globals():
            return {n: self._follow(n, *plans[n], stopwatch) for n in order}

    def _follow(self, n: int, seeding: int, actions: np.ndarray, stopwatch: Stopwatch) -> Outcome:
        observation, score = self._begin(n, seeding), 0.0
        began = stopwatch.read()
        for done, action in enumerate(actions, 1):
            observation, reward, dead, cut, _ = self._step(n, action)
            score, spent = score + reward, stopwatch.read() - began
            expected = spent * len(actions) / done if spent > _SAMPLE * self._resume_seconds else spent
            if dead or cut or began + expected > self._resume_seconds:
                score = math.nan
                break
        return np.array(observation, self.spaces.observation_dtype), score

    @property
    def pictures_per_second(self) -> float:
        return self._envs[0].metadata.get("render_fps") or 30

    def picture(self) -> np.ndarray:
        """The first environment as RGB bytes, if it was made with that ``render_mode``."""
        try:
            with self._keeping_globals():
                picture = np.asarray(self._envs[0].render())
        except (NotImplementedError, gym.error.Error) as error:
            raise ValueError(f"The environment cannot draw itself: {error!r}") from error
        if picture.ndim != 3:
            raise ValueError("The environment cannot draw itself: its render() returns no image.")
        return (picture * 255).astype(np.uint8) if picture.dtype.kind == "f" else picture.astype(np.uint8)

    def close(self) -> None:
        with contextlib.closing(self._watchdog), self._watchdog, self._keeping_globals():
            while self._envs:
                self._envs.pop().close()
