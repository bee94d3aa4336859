"""Atari through ale-py's C++ vector environment.

Its defaults are the standard preprocessing: up to 30 no-ops and FIRE at a reset, 4 frames to a step with the last
two max-pooled, 84 x 84 grey, stacks of 4, and 108,000 frames at most. The settings add the id's sticky actions.
For learning, rewards are clipped to their sign and a lost life ends an episode. Both happen here, so that scores are
those of whole, unclipped games.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.env_ids import ATARI, spelled
from accel_opt.rl.envs.adapting import describe
from accel_opt.rl.envs.interface import Outcomes, Plans, Step, nth_seed
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.placement import allowed_cores

_OURS = ("autoreset_mode", "batch_size", "continuous", "grayscale", "life_loss_info")
# With a size of 0, ale-py hangs.
_SIZES = ("frameskip", "img_height", "img_width", "stack_num")
_LARGEST_SIZE = 1024
# Seeding loads the ROM again, which costs as much as 200 steps. So a game gets a new seed only after this many.
_STEPS_PER_SEED = 4000


def _rom(env_id: str) -> str:
    from ale_py import roms

    games = {f"{ATARI}{rom.title().replace('_', '')}-v5": rom for rom in roms.get_all_rom_ids()}
    if not (rom := games.get(spelled(env_id, games))):
        raise ValueError(f"Unknown Atari environment {env_id!r} (env.id). They are named like ALE/Pong-v5.")
    # ale-py ships a few ROMs that it does not register. Loading one ends the process.
    if not any(spec.namespace == "ALE" and spec.kwargs.get("game") == rom for spec in gym.registry.values()):
        raise ValueError(f"ale-py has no one-player version of {env_id!r} (env.id). Choose another game.")
    return rom


class AtariEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int], training: bool) -> None:
        try:
            from ale_py.vector_env import AtariVectorEnv
        except ImportError as error:
            raise ValueError(f"The environment {settings.id!r} needs ale-py: install the extra `atari`.") from error
        rom = _rom(settings.id)
        options: dict[str, Any] = {"num_threads": min(len(seeds), len(allowed_cores()))}
        options |= arguments_for(settings.kwargs, "env.kwargs", AtariVectorEnv)
        if fixed := sorted(options.keys() & _OURS):
            raise ValueError(f"env.kwargs cannot set {fixed} for Atari.")
        for name in _SIZES:
            if type(size := options.get(name, 1)) is not int or not 1 <= size <= _LARGEST_SIZE:
                raise ValueError(
                    f"env.kwargs.{name} must be an integer from 1 to {_LARGEST_SIZE} for Atari, not {size!r}."
                )
        self._clip = options.pop("reward_clipping", True)
        self._episodic_life = options.pop("episodic_life", True) and training
        self._seeds, self.count = seeds, len(seeds)
        self.time_limited = options.get("max_num_frames_per_episode") != 0
        self._seedings, self._ages = np.zeros(self.count, int), np.zeros(self.count, int)
        try:
            self._env = AtariVectorEnv(rom, self.count, autoreset_mode="SameStep", reward_clipping=False, **options)
        except (gym.error.Error, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"Cannot make the environment {settings.id!r} (env.kwargs): {error}") from error
        actions: gym.Space = gym.spaces.Discrete(len(self._env.ale.get_action_set()))
        shape: Any = self._env.single_observation_space.shape
        spaces = describe(gym.spaces.Box(0, 255, shape, np.uint8), actions, settings)
        self.spaces = dataclasses.replace(spaces, stacked=True, channels="first")

    def reset(self) -> np.ndarray:
        observations, info = self._env.reset(seed=np.array(self._seeds))
        self._lives = info["lives"]
        return observations

    def _reseed(self, which: np.ndarray) -> np.ndarray:
        """Begin new games there, and return the observations of all."""
        seeds = [nth_seed(self._seeds[n], self._seedings[n]) for n in np.flatnonzero(which).tolist()]
        observations, info = self._env.reset(seed=np.array(seeds), options={"reset_mask": which})
        self._lives, self._ages[which] = info["lives"], 0
        return observations

    def step(self, actions: np.ndarray) -> Step:
        observations, scores, terminated, truncated, info = self._env.step(actions)
        over = terminated | truncated
        died = ~over & (info["lives"] < self._lives) & self._episodic_life
        self._lives = info["lives"]
        finals = {int(n): (info["final_obs"] if over[n] else observations)[n] for n in np.flatnonzero(over | died)}
        rewards = np.sign(scores) if self._clip else scores
        self._ages += 1
        if (reseeded := over & (self._ages >= _STEPS_PER_SEED)).any():
            self._seedings += reseeded
            observations = self._reseed(reseeded)
        return Step(observations, rewards, terminated | died, truncated, finals, scores, over, reseeded, {})

    def retrace(self, plans: Plans) -> Outcomes:
        """The games can only step together, so each starts when it has as many steps to go as the longest."""
        longest = max(len(actions) for _, actions in plans.values())
        starts, table = np.full(self.count, -1), np.zeros((longest, self.count), np.int32)
        for n, (seeding, actions) in plans.items():
            self._seedings[n], starts[n] = seeding, longest - len(actions)
            table[starts[n] :, n] = actions
        scores = np.zeros(self.count)
        for t in range(longest + 1):
            if (starting := starts == t).any():
                observations, scores[starting] = self._reseed(starting), 0
            if t < longest:
                observations, rewards, _, _, info = self._env.step(table[t])
                self._lives, self._ages, scores = info["lives"], self._ages + 1, scores + rewards
        return {n: (observations[n], float(scores[n])) for n in plans}

    def close(self) -> None:
        self._env.close()
        vars(self._env).pop("ale", None)  # If the emulators outlive the interpreter, ale-py prints a page about leaks.
