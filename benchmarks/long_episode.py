"""Seconds to bring environments in worker processes back to the middle of a long episode, as a resuming run does.

Four environments on two workers never end. One kind steps as fast as Python can, and one waits a millisecond.
"""

import contextlib
import time
from typing import Any

import gymnasium as gym
import numpy as np

from accel_opt.rl.envs import make_envs
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import EnvSettings
from accel_opt.rl.state import State

COUNT, WORKERS = 4, 2
#: By the seconds that a step waits: the steps into the episode.
LENGTHS = {0.0: (10_000, 100_000), 0.001: (500, 5_000, 500_000)}


class Endless(gym.Env):
    """Observes and pays the sum of its actions, so where it stands after any steps is known without playing them."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, wait: float) -> None:
        self._wait, self._sum = wait, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self._sum = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._wait:
            time.sleep(self._wait)
        self._sum += action
        return np.array([self._sum], np.float32), float(action), False, False, {}


def state_after(steps: int) -> State:
    game = {"score": float(steps), "length": steps, "first": False, "observation": np.array([steps], np.float32)}
    return game | {"journal/seeding": 0, "journal/actions": np.ones(steps, np.int32), "journal/score": float(steps)}


def main() -> None:
    print("| A step waits | Steps into the episode | Seconds | Episodes that go on |\n|---|---|---|---|")
    for wait, lengths in LENGTHS.items():
        settings = EnvSettings(id="benchmarks.long_episode:Endless", kwargs={"wait": wait}, workers=WORKERS)
        with contextlib.closing(Sampler(make_envs(settings, range(COUNT)))) as sampler:
            for steps in lengths:
                began = time.perf_counter()
                lost = sampler.restore([state_after(steps)] * COUNT)
                seconds = time.perf_counter() - began
                print(
                    f"| {1000 * wait:g} ms | {steps:,} | {seconds:.1f} | {COUNT - len(lost)} of {COUNT} |", flush=True
                )


if __name__ == "__main__":
    main()
