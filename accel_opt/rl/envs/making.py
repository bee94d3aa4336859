"""Makes one Gymnasium environment from its settings, and adapts its spaces to arrays."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings import EnvSettings, WrapperSettings

_MOST_COMBINED_ACTIONS = 4096


class _ForgetStickyAction(gym.Wrapper):
    """MinAtar may repeat an episode's last action in the next, which could then not be played again from its seed."""

    def reset(self, **options: Any) -> Any:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return super().reset(**options)


def as_registered(name: str) -> str:
    alike = [known for known in gym.registry if known.lower() == name.lower()]
    return alike[0] if len(alike) == 1 else name


def make_env(settings: EnvSettings) -> gym.Env:
    is_minatar = settings.id.lower().startswith("minatar/")
    try:
        if is_minatar and not any(spec.namespace == "MinAtar" for spec in gym.registry.values()):
            importlib.import_module("minatar.gym").register_envs()
        env = gym.make(as_registered(settings.id), **settings.kwargs)  # type: ignore[arg-type]
    except (gym.error.Error, ImportError, TypeError, KeyError, AssertionError) as error:
        raise ValueError(f"Cannot make the environment {settings.id!r} (env.id, env.kwargs): {error}") from error
    env = _ForgetStickyAction(env) if is_minatar else env
    for wrapper in settings.wrappers:
        env = _wrap(env, wrapper)
    if not isinstance(env.observation_space, Box):
        try:
            env = gym.wrappers.FlattenObservation(env)
        except NotImplementedError as error:
            raise ValueError(f"The observations of {settings.id} cannot be flattened to an array.") from error
    return env


def _wrap(env: gym.Env, wrapper: WrapperSettings) -> gym.Env:
    module, _, name = wrapper.name.rpartition(":")
    try:
        return getattr(importlib.import_module(module or "gymnasium.wrappers"), name)(env, **wrapper.kwargs)
    except (ImportError, AttributeError, TypeError, KeyError, AssertionError) as error:
        raise ValueError(f"Cannot apply the wrapper {wrapper.name!r} (env.wrappers): {error}") from error


def adapt(env: gym.Env) -> tuple[Spaces, Callable[[Any], Any]]:
    """The environment's spaces as an agent sees them, and a function from an agent's action to its own."""
    observed = env.observation_space
    if not isinstance(observed, Box):
        raise ValueError(f"Observations in {observed} have no fixed size. Add a wrapper that makes them a Box.")
    is_bytes = observed.dtype in (np.uint8, np.bool_)
    scale = 1 / 255 if is_bytes and observed.high.max() == 255 else 1.0
    discrete, size, translate = _actions(env.action_space)
    stacked = isinstance(env, gym.wrappers.FrameStackObservation)
    return Spaces(observed.shape, "uint8" if is_bytes else "float32", scale, discrete, size, stacked), translate


def _actions(space: gym.Space) -> tuple[bool, int, Callable[[Any], Any]]:
    if isinstance(space, Discrete):
        start = int(space.start)
        return True, int(space.n), lambda action: int(action) + start
    if isinstance(space, Box):
        low, high = space.low, space.high
        return False, low.size, lambda action: action.reshape(low.shape).clip(low, high).astype(low.dtype)
    if isinstance(space, MultiDiscrete | MultiBinary):
        counts, starts = (space.nvec, space.start) if isinstance(space, MultiDiscrete) else (np.full(space.shape, 2), 0)
        if (size := math.prod(counts.ravel().tolist())) <= _MOST_COMBINED_ACTIONS:
            table = np.array(list(np.ndindex(*counts.ravel()))).reshape(size, *counts.shape) + starts
            return True, size, lambda action: table[action].astype(space.dtype)
    raise ValueError(
        f"The action space {space} is not supported. It must be Discrete, Box, or a MultiDiscrete or MultiBinary "
        f"of at most {_MOST_COMBINED_ACTIONS} combinations."
    )
