"""Atari through ale-py's C++ vector environment.

Its defaults are the standard preprocessing: up to 30 no-ops and FIRE at a reset, 4 frames to a step with the last
two max-pooled, 84 x 84 grey, stacks of 4, and 108,000 frames at most. For learning, rewards are clipped to their
sign and a lost life ends an episode. Both happen here, so that scores are those of whole, unclipped games.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.rl.envs.interface import Spaces, Step
from accel_opt.rl.settings import EnvSettings
from sync.placement import allowed_cores

_OURS = ("autoreset_mode", "batch_size", "continuous", "grayscale", "life_loss_info")


class AtariEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int], training: bool) -> None:
        try:
            from ale_py import roms
            from ale_py.vector_env import AtariVectorEnv
        except ImportError as error:
            raise ValueError(f"The environment {settings.id!r} needs ale-py: install the extra `atari`.") from error
        named = re.fullmatch(r"ALE/(\w+)-v5", settings.id)
        games = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
        if not named or named[1].lower() not in games:
            raise ValueError(f"Unknown Atari environment {settings.id!r} (env.id). They are named like ALE/Pong-v5.")
        options: dict[str, Any] = {"num_threads": min(len(seeds), len(allowed_cores()))} | settings.kwargs
        if fixed := sorted(options.keys() & _OURS):
            raise ValueError(f"env.kwargs cannot set {fixed} for Atari.")
        self._clip = options.pop("reward_clipping", True)
        self._episodic_life = options.pop("episodic_life", True) and training
        self._seeds, self.count = seeds, len(seeds)
        try:
            self._env = AtariVectorEnv(
                games[named[1].lower()], self.count, autoreset_mode="SameStep", reward_clipping=False, **options
            )
        except TypeError as error:
            raise ValueError(f"Cannot make the environment {settings.id!r} (env.kwargs): {error}") from error
        shape: Any = self._env.single_observation_space.shape
        self.spaces = Spaces(shape, "uint8", 1 / 255, True, len(self._env.ale.get_action_set()), stacked=True)

    def reset(self) -> np.ndarray:
        observations, info = self._env.reset(seed=np.array(self._seeds))
        self._lives = info["lives"]
        return observations

    def send(self, actions: np.ndarray) -> None:
        self._env.send(actions)

    def receive(self) -> Step:
        observations, scores, terminated, truncated, info = self._env.recv()
        over = terminated | truncated
        died = ~over & (info["lives"] < self._lives) & self._episodic_life
        self._lives = info["lives"]
        finals = {int(n): (info["final_obs"] if over[n] else observations)[n] for n in np.flatnonzero(over | died)}
        rewards = np.sign(scores) if self._clip else scores
        return Step(observations, rewards, terminated | died, truncated, finals, scores, over)

    def close(self) -> None:
        self._env.close()
