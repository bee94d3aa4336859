"""Adapts Gymnasium's spaces to the arrays that an agent sees and gives."""

import math
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from accel_opt.rl.envs.interface import Spaces

_MOST_COMBINED_ACTIONS = 4096

#: From an agent's action to the environment's own.
Translation = Callable[[np.ndarray], np.ndarray | int]


def adapt(env: gym.Env) -> tuple[Spaces, Translation]:
    """The environment's spaces as an agent sees them, and a function from an agent's action to its own."""
    stacked = isinstance(env, gym.wrappers.FrameStackObservation)
    return describe(env.observation_space, env.action_space, stacked=stacked), _translation(env.action_space)


def describe(observed: gym.Space, actions: gym.Space, *, stacked: bool = False) -> Spaces:
    if not isinstance(observed, Box):
        raise ValueError(f"Observations in {observed} have no fixed size. Add a wrapper that makes them a Box.")
    is_bytes = observed.dtype in (np.uint8, np.bool_)
    scale = 1 / 255 if is_bytes and observed.high.max() == 255 else 1.0
    if isinstance(actions, Discrete):
        discrete, size = True, int(actions.n)
    elif isinstance(actions, Box):
        discrete, size = False, actions.low.size
    else:
        discrete, size = True, len(combinations(actions))
    return Spaces(observed.shape, "uint8" if is_bytes else "float32", scale, discrete, size, stacked)


def combinations(space: gym.Space) -> np.ndarray:
    """Every action of a MultiDiscrete or MultiBinary, in the order in which an agent numbers them."""
    if isinstance(space, MultiDiscrete | MultiBinary):
        counts, starts = (space.nvec, space.start) if isinstance(space, MultiDiscrete) else (np.full(space.shape, 2), 0)
        if (size := math.prod(counts.ravel().tolist())) <= _MOST_COMBINED_ACTIONS:
            table = np.array(list(np.ndindex(*counts.ravel()))).reshape(size, *counts.shape) + starts
            return table.astype(space.dtype)
    raise ValueError(
        f"The action space {space} is not supported. It must be Discrete, Box, or a MultiDiscrete or MultiBinary "
        f"of at most {_MOST_COMBINED_ACTIONS} combinations."
    )


def _translation(space: gym.Space) -> Translation:
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda action: int(action) + start
    if isinstance(space, Box):
        low, high = space.low, space.high
        return lambda action: action.reshape(low.shape).clip(low, high).astype(low.dtype)
    table = combinations(space)
    return lambda action: table[action].copy()
