"""Tiny environments with continuous actions, and a user's layer for one of them."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict

from accel_opt import DeviceEnv, nn
from accel_opt.graph import T
from tests import device_envs


class Counter(device_envs.Counter):
    def __init__(self, truncate=False, low=-1.0, high=1.0):
        super().__init__(truncate)
        self.action_space = Box(float(low), float(high), (1,))


class Drift(DeviceEnv):
    """Only the actions decide it. It pays its first place, until it leaves the bounds or time is up."""

    observation_space, action_space, max_episode_steps = Box(-9, 9, (3,)), Box(-2, 2, (2,)), 5

    def reset(self, key):
        return (state := jnp.float32([0.25, -0.5, 0])), state

    def step(self, key, state, action):
        state += jnp.append(action / 4, 0.25)
        return state, state, state[0], abs(state[0]) > 1


class Beacon(DeviceEnv):
    """One of two channels is lit, and the best action is 1 or 5. Always taking 3 earns 0."""

    observation_space, action_space = Box(0, 255, (4, 4, 2), np.uint8), Box(0, 6, (1,))

    def reset(self, key):
        lit = jax.random.randint(key, (), 0, 2)
        return lit, self._seen(lit)

    def step(self, key, lit, action):
        return lit, self._seen(lit), 1 - abs(action[0] - 1 - 4 * lit) / 2, True

    def _seen(self, lit):
        return jnp.zeros((4, 4, 2), np.uint8).at[..., lit].set(255)


class Signpost(Beacon):
    observation_space = Dict({"idle": Box(0, 1, (1,)), "sign": Box(0, 1, (2,))})

    def _seen(self, lit):
        return {"idle": jnp.zeros(1), "sign": jax.nn.one_hot(lit, 2)}


class Reader(nn.Layer):
    def __init__(self, shapes, rng):
        super().__init__("reader")
        self.dense = nn.Dense(shapes["sign"][0], 4, rng=rng)

    def __call__(self, parts):
        return T.tanh(self.dense(parts["sign"]))
