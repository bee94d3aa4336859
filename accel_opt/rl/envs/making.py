"""Makes one Gymnasium environment from its settings."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version
from gymnasium.spaces import Box

from accel_opt import _user_code
from accel_opt.rl.env_ids import GYMNAX, register_minatar
from accel_opt.rl.envs.device_env import users_maker
from accel_opt.rl.settings import EnvSettings, WrapperSettings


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
    if colon and isinstance(error, TypeError) and "must inherit" in str(error):
        return " If it is a function that makes a DeviceEnv, say so in its return annotation."
    return " Run `pip install minatar`." if getattr(error, "name", None) == "minatar" else ""


def _make_bare(settings: EnvSettings) -> gym.Env:
    if settings.id.startswith(GYMNAX) or users_maker(settings.id):
        from accel_opt.rl.envs.device import hosted  # It imports JAX, which other workers do without.

        return hosted.make(settings)
    is_minatar = settings.id.startswith("MinAtar/")
    try:
        if is_minatar:
            register_minatar()
        env = gym.make(_find(settings.id), **settings.kwargs)  # type: ignore[arg-type]
    except (gym.error.Error, ImportError, TypeError, KeyError, ValueError, AssertionError) as error:
        cause = f"{error}{_mend(settings.id, error)}"
        raise ValueError(f"Cannot make the environment {settings.id!r} (env.id, env.kwargs): {cause}") from error
    return _ForgetStickyAction(env) if is_minatar else env


def make_env(settings: EnvSettings) -> gym.Env:
    env = _make_bare(settings)
    for wrapper in settings.wrappers:
        env = _wrap(env, wrapper)
    if not isinstance(env.observation_space, Box):
        try:
            env = gym.wrappers.FlattenObservation(env)
        except NotImplementedError as error:
            raise ValueError(f"The observations of {settings.id} cannot be flattened to an array.") from error
    return env


def has_time_limit(env: gym.Env) -> bool:
    return isinstance(env, gym.wrappers.TimeLimit) or (isinstance(env, gym.Wrapper) and has_time_limit(env.env))


def _wrap(env: gym.Env, wrapper: WrapperSettings) -> gym.Env:
    name = wrapper.name if ":" in wrapper.name else f"gymnasium.wrappers:{wrapper.name}"
    try:
        return _user_code.find(name)(env, **wrapper.kwargs)
    except (ImportError, AttributeError, TypeError, KeyError, ValueError, AssertionError) as error:
        raise ValueError(f"Cannot apply the wrapper {wrapper.name!r} (env.wrappers): {error}") from error
