"""What ``envs`` does to observations and actions between an environment and its agent, as graphs over a batch."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.rl.envs.actions import Rescaling, combinations, starts
from accel_opt.rl.envs.interface import Spaces

#: The keys and indices that lead to a leaf of a Dict or a Tuple.
Path: TypeAlias = tuple[str | int, ...]


def leaves(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, gym.Space]]:
    """In the order in which they are flattened."""
    if not isinstance(space, Dict | Tuple):
        yield path, space
        return
    for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
        yield from leaves(part, (*path, key))


def options(space: Discrete | MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """The least value of each element, and the number of its values."""
    return np.asarray(space.start), np.asarray(space.n if isinstance(space, Discrete) else space.nvec)


def agents_observations(spaces: Spaces, space: gym.Space, raw: Sequence[Variable]) -> Variable:
    """``raw`` has a variable for each of the ``leaves`` of ``space``."""
    if isinstance(space, Box):
        return raw[0].astype(spaces.observation_dtype)
    parts = [_flat(leaf, x).astype(spaces.observation_dtype) for (_, leaf), x in zip(leaves(space), raw, strict=True)]
    return T.concatenate(parts, axis=1)


def _flat(space: gym.Space, x: Variable) -> Variable:
    x = x.reshape((x.shape[0], int(np.prod(space.shape or ()))))
    if not isinstance(space, Discrete | MultiDiscrete):
        return x
    least, counts = (array.ravel().astype(np.int64) for array in options(space))
    values = np.concatenate([np.arange(start, start + count) for start, count in zip(least, counts, strict=True)])
    return T.eq(x[:, np.arange(len(counts)).repeat(counts)], values)


def own_actions(spaces: Spaces, space: gym.Space, actions: Variable) -> Variable:
    """The environment's actions for an agent's."""
    dtype, shape = np.dtype(space.dtype), (actions.shape[0], *(space.shape or ()))
    if isinstance(space, Discrete):
        return (actions + np.int64(space.start)).astype(dtype.name)
    if spaces.factors:
        return (actions.reshape(shape) + starts(space).astype(np.int64)).astype(dtype.name)
    if not isinstance(space, Box):
        return T.constant(combinations(space))[actions]
    actions = actions.reshape(shape)
    if spaces.rescales_actions:
        rescaling = Rescaling.of(space)
        within = dtype if dtype == np.float32 else np.float64  # Not every runtime has float64.
        actions = actions * np.asarray(rescaling.radius, within) + np.asarray(rescaling.centre, within)
        actions = T.round(actions, "half_to_even") if rescaling.rounds else actions
    return T.clip(actions, space.low, space.high).astype(dtype.name)
