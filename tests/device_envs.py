"""Tiny device environments whose right answers are known. The first five are those of envs.py."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from accel_opt import DeviceEnv


class Counter(DeviceEnv):
    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)

    def __init__(self, truncate=False):
        self.max_episode_steps = 3 if truncate else None

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, count, action):
        return count + 1, count + 1, 1.0, (count[0] == 2) & (self.max_episode_steps is None)


class Recall(DeviceEnv):
    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.float32([2 * cue - 1, 0])

    def step(self, key, state, action):
        cue, time = state[0], state[1] + 1
        return (cue, time), jnp.float32([0, time == 3]), jnp.float32((time == 4) & (action == cue)), time == 4


class Aim(DeviceEnv):
    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, key):
        goal = jax.random.uniform(key, (1,), minval=-1)
        return goal, goal

    def step(self, key, goal, action):
        return goal, goal, 1 - abs(action - goal)[0], True


class Lamps(DeviceEnv):
    observation_space, action_space = Box(0, 255, (6, 6, 2), np.uint8), Discrete(2, start=5)

    def reset(self, key):
        lit = jax.random.randint(key, (), 0, 2)
        return lit, self._image(lit)

    def step(self, key, lit, action):
        return lit, self._image(lit), jnp.float32(action == 5 + lit), True

    def _image(self, lit):
        return jnp.zeros((6, 6, 2), np.uint8).at[..., lit].set(255)


class Doors(DeviceEnv):
    """It has two factors, and a forbidden action pays NaN. After step ``stuck``, the second has no open door."""

    observation_space = Dict(cue=Discrete(2), action_mask=MultiBinary(7))
    action_space = MultiDiscrete([3, 4], start=[1, 1])

    def __init__(self, stuck=2):
        self._stuck = stuck

    def _shown(self, key, time, score):
        cue, first, second = jax.random.randint(key, (3,), 0, 12)
        masks = (jnp.arange(3) + first) % 3 < 2, ((jnp.arange(4) + second) % 4 < 2) & (time < self._stuck)
        return (cue % 2, masks, time, score), {"cue": cue % 2, "action_mask": jnp.concatenate(masks)}

    def reset(self, key):
        return self._shown(key, 0, 0.0)

    def step(self, key, state, action):
        (cue, masks, time, score), reward = state, 0.0
        for mask, door in zip(masks, action - 1, strict=True):
            best = jnp.where(cue, len(mask) - 1 - mask[::-1].argmax(), mask.argmax())
            reward += jnp.where(mask[door], (door == best) / 2, jnp.nan)
        return *self._shown(key, time + 1, score + reward), reward, time == 1

    def episode_info(self, state):
        score = state[3]
        return {"is_success": score == 2, "perfect": jnp.where(score == 2, score, jnp.nan), "masks": state[1], "a": "b"}


class Ledge(DeviceEnv):
    """A walk that pays its place, until it falls off or runs out of time. Without wind, only the actions decide it."""

    observation_space, action_space, max_episode_steps = Box(-9, 9, (2,)), Discrete(2), 5

    def __init__(self, wind=0.0):
        self._wind = wind

    def reset(self, key):
        state = jnp.stack([0.25 + self._wind * jax.random.uniform(key), 0])
        return state, state

    def step(self, key, state, action):
        state += jnp.stack([action - 0.5 + self._wind * jax.random.uniform(key, minval=-1), 0.25])
        return state, state, state[0], abs(state[0]) > 1


class Lottery(DeviceEnv):
    """Shows a ticket that is drawn at the start, and pays 1 a step without end.

    At its step ``when``, the holder of the ticket ``loser`` gives NaN as its reward or in its observation.
    With None they all do.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, loser=-1.0, when=0, spoils="reward"):
        self._loser, self._when, self._spoils = loser, when, spoils

    def reset(self, key):
        ticket = jax.random.uniform(key, (1,))
        return (ticket, 0), ticket

    def step(self, key, state, action):
        ticket, time = state[0], state[1] + 1
        one = jnp.where((self._loser is None or ticket[0] == self._loser) & (time == self._when), jnp.nan, 1.0)
        observation, reward = (ticket, one) if self._spoils == "reward" else (ticket * one, 1.0)
        return (ticket, time), observation, reward, False


class Odometer(DeviceEnv):
    """Counts in int32 by 50 a step, in a space of bytes."""

    observation_space, action_space = Box(0, 255, (1,), "uint8"), Discrete(2)

    def reset(self, key):
        return jnp.zeros(1, int), jnp.zeros(1, int)

    def step(self, key, count, action):
        return count + 50, count + 50, 1.0, False
