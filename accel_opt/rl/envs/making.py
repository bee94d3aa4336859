"""Makes one Gymnasium environment from its settings, and adapts its spaces to arrays."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from accel_opt import _user_code
from accel_opt.rl.env_ids import register_minatar
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings import EnvSettings, WrapperSettings

_MOST_COMBINED_ACTIONS = 4096


class _ForgetStickyAction(gym.Wrapper):
    """MinAtar may repeat an episode's last action in the next, which could then not be played again from its seed."""

    def reset(self, **options: Any) -> Any:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return super().reset(**options)


def _find(env_id: str) -> str | EnvSpec:
    """What ``gym.make`` takes. After a module comes an id that importing it registers, or else one of its classes."""
    module, colon, name = env_id.partition(":")
    if not colon:
        return env_id
    imported = _user_code.import_module(module)
    if name in gym.registry:
        return name
    if callable(maker := getattr(imported, name, None)):
        return EnvSpec(name, entry_point=maker)
    if name.isidentifier() and find_highest_version(None, name) is None:
        _user_code.find(env_id)  # Raises, with the classes that there are.
    return name


def _mend(env_id: str, error: Exception) -> str:
    module, colon, _ = env_id.partition(":")
    if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
        return _user_code.hiding(module) if colon else f" For one of your own, name its module: my_module:{env_id}."
    return " Run `pip install minatar`." if getattr(error, "name", None) == "minatar" else ""


def make_env(settings: EnvSettings) -> gym.Env:
    is_minatar = settings.id.startswith("MinAtar/")
    try:
        if is_minatar:
            register_minatar()
        env = gym.make(_find(settings.id), **settings.kwargs)  # type: ignore[arg-type]
    except (gym.error.Error, ImportError, TypeError, KeyError, ValueError, AssertionError) as error:
        cause = f"{error}{_mend(settings.id, error)}"
        raise ValueError(f"Cannot make the environment {settings.id!r} (env.id, env.kwargs): {cause}") from error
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
    name = wrapper.name if ":" in wrapper.name else f"gymnasium.wrappers:{wrapper.name}"
    try:
        return _user_code.find(name)(env, **wrapper.kwargs)
    except (ImportError, AttributeError, TypeError, KeyError, ValueError, AssertionError) as error:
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
