"""An environment with spaces of choice, which keeps what it showed and what it was given."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

OBSERVED = {
    "vector": Box(-3, 5, (3,), np.float64),
    "number": Box(-1, 1, (1,)),
    "integers": Box(-300, 300, (2, 2), np.int16),
    "discrete": Discrete(7, start=-2),
    "multi": MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    "pixels": Box(0, 255, (6, 5, 3), np.uint8),
    "planes": Box(0, 1, (5, 5), bool),
    "nested": Dict(
        [
            ("state", Tuple([Box(-2, 2, ()), Discrete(3, start=1), Dict(bits=MultiBinary([2, 2]))])),
            ("image", Box(0, 255, (5, 5, 2), np.uint8)),
        ]
    ),
}
ACTED = {
    "discrete": Discrete(5, start=-1),
    "unit": Box(-1, 1, (2,)),
    "bounded": Box(np.float64([0, -5]), np.float64([10, -4]), dtype=np.float64),
    "box": Box(np.float32([[0, -np.inf], [-5, 2]]), np.float32([[10, 3], [-4, np.inf]])),
    "integers": Box(-2, 9, (3,), np.int32),
    "multi": MultiDiscrete([[3, 2], [2, 4]], np.int16, start=[[1, 0], [-1, 3]]),
    "binary": MultiBinary(3),
}


class AnySpaces(gym.Env):
    """Observations are random, and so are the ends of episodes. With ``masked``, two of five actions are allowed."""

    def __init__(self, observed, acted, masked=False):
        self.observation_space, self.action_space = copy.deepcopy(OBSERVED[observed]), ACTED[acted]
        self._masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), self._info()

    def step(self, action):
        return self.observation_space.sample(), 0.0, bool(self.np_random.random() < 0.2), False, self._info()

    def _info(self):
        return {"action_mask": np.int8(self.np_random.permutation(5) < 2)} if self._masked else {}


class Recorded(gym.Wrapper):
    """As the last wrapper, it sees what a loaded policy is to take and to give."""

    #: For each one that has been made, its steps as (observation, action).
    logs = []  # noqa: RUF012

    def __init__(self, env):
        super().__init__(env)
        self.logs.append(log := [])
        self._log = log

    def reset(self, **options):
        return self._keep(*super().reset(**options))

    def step(self, action):
        self._log.append((self._shown, copy.copy(action)))
        return self._keep(*super().step(action))

    def _keep(self, observation, *rest):
        self._shown = copy.deepcopy(observation | rest[-1] if rest[-1] else observation)
        return observation, *rest
