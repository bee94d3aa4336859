"""Tiny environments whose right answers are known."""

import os
import random
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Counter(gym.Env):
    """Counts 0, 1, 2, 3 with a reward of 1 a step, and there terminates or runs out of time."""

    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)

    def __init__(self, truncate=False, fail_at=None):
        self._truncate, self._steps_left = truncate, fail_at or -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._count = np.zeros(1, np.float32)
        return self._count, {}

    def step(self, action):
        self._steps_left -= 1
        if not self._steps_left:
            raise OSError("the simulator broke")
        self._count += 1  # In place, as careless environments do.
        end = bool(self._count[0] == 3)
        return self._count, 1.0, end and not self._truncate, end and self._truncate, {}


class Recall(gym.Env):
    """Shows a cue, then nothing for three steps, and pays 1 for naming the cue. Guessing earns 0.5."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._time = self.np_random.integers(2), 0
        return np.float32([2 * self._cue - 1, 0]), {}

    def step(self, action):
        self._time += 1
        end = self._time == 4
        return np.float32([0, self._time == 3]), float(end and action == self._cue), end, False, {}


class Aim(gym.Env):
    """One step: the reward is 1 less the distance from the action to the observation."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._goal, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self._goal, 1 - abs(action - self._goal)[0], True, False, {}


class Lamps(gym.Env):
    """One step: a 6 x 6 image, channels last, is lit in one of two channels, and naming it pays 1."""

    observation_space, action_space = Box(0, 255, (6, 6, 2), np.uint8), Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._lit = self.np_random.integers(2)
        self._image = np.zeros((6, 6, 2), np.uint8)
        self._image[..., self._lit] = 255
        return self._image, {}

    def step(self, action):
        return self._image, float(action == 5 + self._lit), True, False, {}


class Echo(gym.Env):
    """Observes its last action, and what its process has started or could start."""

    action_space = MultiDiscrete([2, 3], start=[0, 1])
    observation_space = Dict(action=Box(0, 9, (2,)), process=Box(0, 1, (3,)))

    def reset(self, *, seed=None, options=None):
        return self.step([0, 0])[0], {}

    def step(self, action):
        process = ["mpi4py.MPI" in sys.modules, "PMI_RANK" in os.environ, os.environ.get("CUDA_VISIBLE_DEVICES") != ""]
        return {"action": np.float32(action), "process": np.float32(process)}, 0.0, False, False, {}


class Wild(Recall):
    """Ignores its seed."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.random.default_rng().random(2, np.float32) / 9, *rest


class Dice(gym.Env):
    """Observes a draw from every generator that it has not seeded, for three steps."""

    observation_space, action_space = Box(0, 1, (5,)), Discrete(2)

    def __init__(self):
        self._offset = random.random() * np.random.rand()

    def reset(self, *, seed=None, options=None):
        self._time = -1
        return self.step(0)[0], {}

    def step(self, action):
        self._time += 1
        draws = [np.random.rand(), random.random(), self.np_random.random(), self.observation_space.sample()[0]]
        return np.float32([*draws, self._offset * draws[0]]), 0.0, self._time == 3, False, {}


class Plodding(gym.Env):
    """Counts without end, and takes 10 ms a step."""

    observation_space, action_space = Box(0, np.inf, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._count = 0
        return np.zeros(1), {}

    def step(self, action):
        time.sleep(0.01)
        self._count += 1
        return np.array([self._count]), 0.0, False, False, {}


class Spiky(gym.Env):
    """Pays 1 a step without end. At step ``when`` it gives ``value``, unless the variable MENDED is set."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, spoils="reward", value="nan", when=0, rank=None):
        self._spoils, self._value, self._when = spoils, float(value), when
        self._mended = "MENDED" in os.environ or rank not in (None, int(os.environ.get("SPIKY_RANK", 0)))

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.array([0, self._value if self._spoils == "reset" else 1]), {}

    def step(self, action):
        self._time += 1
        now = self._time == self._when and not self._mended
        if self._spoils == "shape":
            return np.ones(2 + (now and action)), 1, False, False, {}
        seen, reward = (1, self._value) if self._spoils == "reward" else (self._value, 1)
        return np.array([action, seen if now else 1]), reward if now else 1, now and self._spoils == "final", False, {}


class Doors(gym.Env):
    """For two steps, each factor pays for its last open door if the cue is 1, and otherwise for its first.

    The mask comes ``via`` the observation, info or a method. A perfect episode scores 2, and reports success.
    """

    def __init__(self, via="info", factors=None):
        self._via, self._sizes = via, factors or [4]
        self.action_space = MultiDiscrete(factors, start=[1] * len(factors)) if factors else Discrete(4, start=1)
        self.observation_space = Discrete(2)
        if via == "observation":
            self.observation_space = Dict(cue=Discrete(2), action_mask=Tuple(map(MultiBinary, self._sizes)))
        if via == "method":
            self.action_masks = lambda: np.concatenate(self._open).astype(bool).tolist()

    def _shown(self):
        self._cue = self.np_random.integers(2)
        self._open = tuple(np.int8(self.np_random.permutation(size) < 2 * (self._time < 2)) for size in self._sizes)
        if self._via == "observation":
            return {"cue": self._cue, "action_mask": self._open}, {}
        return self._cue, {"action_mask": self._open} if self._via == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = self._score = 0
        return self._shown()

    def step(self, action):
        doors = list(zip(self._open, np.atleast_1d(action) - 1, strict=True))
        assert all(mask[door] for mask, door in doors), "a forbidden action"
        reward = np.mean([door == np.flatnonzero(mask)[-self._cue] for mask, door in doors])
        self._time, self._score = self._time + 1, self._score + reward
        observation, info = self._shown()
        return observation, reward, self._time == 2, False, info | {"is_success": self._score == 2}


for _kind in (Doors, Spiky, Counter, Recall, Aim, Lamps, Echo, Wild):
    gym.register(f"{_kind.__name__}-v0", _kind, disable_env_checker=True)
