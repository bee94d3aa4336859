"""What the actor-learner driver gains on two cores, where playing a rollout takes as long as learning from it.

PPO trains a 64-64 network on 8 environments x 128 steps. A step computes in Python, holding the interpreter's lock, or
else sleeps. Its length is first fitted to the learner's time. The two drivers then take turns.
"""

import contextlib
import os
import statistics
import time
from typing import Any

import gymnasium as gym
import numpy as np

from accel_opt.experiment.config import Config
from accel_opt.experiment.placing import place
from accel_opt.rl.drivers.driver import Driver
from accel_opt.rl.group import Group
from accel_opt.sync import timing, world

COUNT, STEPS, TURNS, ROUNDS = 8, 128, 5, 5


class Busy(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (16,)), gym.spaces.Discrete(4)
    #: The additions in a step, and the seconds that it sleeps.
    work, wait = 0, 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._seen = self.np_random.uniform(-1, 1, 16).astype(np.float32)
        return self._seen, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        total = 0
        for number in range(self.work):
            total += number
        if self.wait:
            time.sleep(self.wait)
        return self._seen, float(self._seen[action]), False, False, {}


def make(cleanup: contextlib.ExitStack, *, actor_learner: bool) -> Driver:
    env = {"id": f"{__name__}:Busy", "count": COUNT, "kwargs": {"max_episode_steps": 100}}
    config = Config.model_validate(
        {
            "total_steps": 10**9,
            "env": env | {"actor_learner": actor_learner},
            "network": {"hidden": [64, 64]},
            "agent": {"name": "ppo", "rollout_steps": STEPS, "epochs": 64, "minibatch_size": 64},
            "optimizer": {"learning_rate": 1e-4},
        }
    )
    driver = place(config, config.sync_strategy(1), Group(world()), None, cleanup).driver
    driver.begin()
    seconds(driver, 2)
    return driver


def seconds(driver: Driver, rounds: int = ROUNDS) -> tuple[float, float]:
    """Those of a round, and of its learning."""
    began, before = time.perf_counter(), timing.totals()["gradient"]
    for _ in range(rounds):
        driver.run(driver.own_steps, 1)
    return (time.perf_counter() - began) / rounds, (timing.totals()["gradient"] - before) / rounds


def fit(driver: Driver, name: str, guess: float) -> None:
    """Set that attribute of the environments so that playing takes as long as learning."""
    Busy.work, Busy.wait = 0, 0.0
    whole, learning = seconds(driver)
    idle = whole - learning
    for _ in range(3):
        setattr(Busy, name, type(getattr(Busy, name))(guess))
        whole, learning = seconds(driver, 2)
        guess *= (learning - idle) / (whole - learning - idle)
    setattr(Busy, name, type(getattr(Busy, name))(guess))


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    world().use_device("cpu")
    print(
        "| A step | Playing, ms | Learning, ms | In turn, ms a round | Overlapped | Gain |\n|---|---|---|---|---|---|"
    )
    with contextlib.ExitStack() as cleanup:
        in_turn, overlapped = (make(cleanup, actor_learner=asked) for asked in (False, True))
        for kind, name, guess in [("computes in Python", "work", 4000), ("sleeps", "wait", 1e-4)]:
            fit(in_turn, name, guess)
            turns = [(*seconds(in_turn), seconds(overlapped)[0]) for _ in range(TURNS)]
            whole, learning, both = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
            row = " | ".join(f"{ms:.0f}" for ms in (whole - learning, learning, whole, both))
            print(f"| {kind} | {row} | {whole / both:.2f} |", flush=True)


if __name__ == "__main__":
    main()
