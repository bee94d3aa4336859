"""Finds an environment's action mask where people put it, and checks it."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.wrappers import FlattenObservation, FrameStackObservation

from accel_opt.rl.envs.contract import Stepped, Unlisted, layers
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.envs.screening import UnfitValueError

#: The key, in a Dict observation and in ``info``.
MASK = "action_mask"
#: The key of an observation that is no Dict, once a mask stands beside it.
REST = "observation"


def has_mask(space: gym.Space) -> bool:
    return isinstance(space, Dict) and MASK in space.spaces


def space_with_mask(space: gym.Space, size: int) -> Dict:
    return Dict([*(space.items() if isinstance(space, Dict) else [(REST, space)]), (MASK, MultiBinary(size))])


def mask_in(mapping: object) -> object:
    return mapping.get(MASK) if isinstance(mapping, Mapping) else None


def into_info(env: gym.Env) -> gym.Env:
    """A mask in a Dict that the user flattens, or from sb3-contrib's ``action_masks()``, is put into ``info``."""
    if has_mask(env.observation_space):
        return env
    for layer in layers(env):
        if isinstance(layer, FlattenObservation) and has_mask(layer.env.observation_space):
            while isinstance(layer.env, FrameStackObservation):
                layer = layer.env
            layer.env = _Copying(layer.env)
            return env
    for layer in layers(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return _Asking(env, method)
    return env


class _Copying(Unlisted):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, _with_mask(info, mask_in(observation))

    def step(self, action: object) -> Stepped:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, _with_mask(info, mask_in(observation))


class _Asking(Unlisted):
    def __init__(self, env: gym.Env, method: Callable[[], object]) -> None:
        super().__init__(env)
        self._method = method

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, _with_mask(info, self._method())

    def step(self, action: object) -> Stepped:
        observation, reward, terminated, truncated, info = self.env.step(action)
        try:
            mask = self._method()
        except Exception:
            if not terminated:  # sb3-contrib never asks a terminal state, and no value is taken of one.
                raise
            mask = None
        return observation, reward, terminated, truncated, _with_mask(info, mask)


def _with_mask(info: object, mask: object) -> dict[str, Any]:
    return {**(info if isinstance(info, Mapping) else {}), MASK: mask}


def needed_size(spaces: Spaces) -> str:
    """A clause for errors."""
    each = f"option of the factors {list(spaces.factors)}, end to end" if spaces.factors else "action"
    return f"must have {spaces.action_size}, one for each {each}"


def as_vector(value: object, spaces: Spaces) -> np.ndarray:
    """A mask from ``info``. The factors' masks may come in tuples, as Gymnasium's ``sample`` takes them."""
    try:
        mask = _joined(value)
    except ValueError:
        mask = None
    if mask is None or mask.dtype.kind not in "biuf":
        raise UnfitValueError(f"the action mask {value!r:.60}", "does not consist of numbers")
    if len(mask) != spaces.action_size:
        raise UnfitValueError(f"an action mask of {len(mask)} entries", needed_size(spaces))
    return mask


def _joined(value: object) -> np.ndarray:
    if isinstance(value, tuple | list) and value and isinstance(value[0], tuple | list | np.ndarray):
        return np.concatenate(list(map(_joined, value)))
    return np.ravel(value)  # type: ignore[call-overload]


def check(mask: np.ndarray, spaces: Spaces, *, ended: bool) -> None:
    """Where an episode has ``ended``, no action is needed."""
    if mask.dtype != bool and (odd := (mask != 0) & (mask != 1)).any():
        raise UnfitValueError(f"an action mask with {mask[odd][0]:g}", "must have 1 for allowed and 0 for forbidden")
    if not ended and not (allows := np.logical_or.reduceat(mask != 0, spaces.factor_starts)).all():
        raise UnfitValueError(*no_action(spaces, int(allows.argmin())))


def no_action(spaces: Spaces, factor: int) -> tuple[str, str]:
    """What an environment gave, and why that is unfit."""
    where = f" in factor {factor}" if spaces.factors else ""
    return "an action mask", f"allows no action{where}, though the episode goes on"
