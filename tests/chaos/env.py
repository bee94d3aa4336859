"""An environment that misbehaves when told to."""

import ctypes
import functools
import math
import os
import time

import gymnasium as gym
import numpy as np

from tests.chaos.switchboard import HOME, Order, Switchboard

_leaked = []


@functools.cache
def _switchboard():
    return Switchboard(os.environ[HOME])


class Walk(gym.Env):
    """Pays 1 for a step towards the middle."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._time = self.np_random.uniform(-1, 1), 0
        return np.float32([self._place, 0]), {}

    def step(self, action):
        move = (action - 0.5) * self.np_random.uniform(0, 1)
        reward = _obey(float(move * self._place < 0 and self._time % 2))
        self._place, self._time = self._place + move, self._time + 1
        return np.float32([self._place, self._time / 13]), reward, abs(self._place) > 2, self._time == 13, {}


def _obey(reward):
    board = _switchboard()
    board.steps += 1
    if board.microseconds_per_step:
        time.sleep(board.microseconds_per_step / 1e6)
    order = board.order if board.target == os.getpid() else Order.NONE
    if not order:
        return reward
    board.obeyed = 1
    if order == Order.LEAK:
        _leaked.append((os.urandom(8192), board.steps % 50 or os.dup(2)))
        return reward
    board.order = Order.NONE
    if order == Order.RAISE:
        raise OSError("the simulator broke")
    while order == Order.HANG:
        time.sleep(1000)
    while order == Order.HANG_IN_C:
        ctypes.PyDLL(None).sleep(1000)  # It keeps the GIL, so no other thread runs.
    return math.nan


gym.register("Walk-v0", Walk, disable_env_checker=True)
