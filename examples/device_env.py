"""Your own environment in JAX, compiled into the training loop: steer a puck onto a goal, against gusts.

    PYTHONPATH=examples accel-opt train ppo_cartpole env.id=device_env:Puck env.kwargs.wind=0.02

Write one environment, without a batch axis. The trainer batches it, counts time and resets it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import accel_opt as ao

PUSHES = np.float32([[1, 0], [-1, 0], [0, 1], [0, -1]])


class State(NamedTuple):
    place: jax.Array
    goal: jax.Array


class Puck(ao.DeviceEnv):
    observation_space = Box(-2, 2, (2,))
    action_space = Discrete(4)
    max_episode_steps = 100

    def __init__(self, wind: float = 0.01) -> None:
        self.wind = wind

    def reset(self, key: jax.Array) -> tuple[State, jax.Array]:
        place, goal = jax.random.uniform(key, (2, 2), minval=-1, maxval=1)
        return State(place, goal), goal - place

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, jax.Array, jax.Array, jax.Array]:
        gust = self.wind * jax.random.normal(key, (2,))
        place = jnp.clip(state.place + 0.1 * jnp.asarray(PUSHES)[action] + gust, -1, 1)
        distance = jnp.linalg.norm(state.goal - place)
        return state._replace(place=place), state.goal - place, -distance, distance < 0.1
