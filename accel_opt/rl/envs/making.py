"""Makes one Gymnasium environment from its settings."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator
from gymnasium.spaces import Box
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from accel_opt import _user_code
from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.env_ids import ATARI, GYMNAX, MINATAR, register_minatar, registered
from accel_opt.rl.envs import masks
from accel_opt.rl.envs.contract import ObservationCheck, layers, with_interface_check
from accel_opt.rl.envs.device_env import users_maker
from accel_opt.rl.settings import EnvSettings
from accel_opt.rl.settings.env import WrapperSettings


class _ForgetStickyAction(gym.Wrapper):
    """MinAtar may repeat an episode's last action in the next, which could then not be played again from its seed."""

    def reset(self, **options: Any) -> Any:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return super().reset(**options)


def is_self_contained(settings: EnvSettings) -> bool:
    """Whether it is known to touch nothing outside itself, so that any number may share a process."""
    spec = registered(settings.id)
    is_gymnasiums = spec is not None and str(spec.entry_point).startswith("gymnasium.")
    known = is_gymnasiums or settings.id.startswith((ATARI, GYMNAX, MINATAR)) or users_maker(settings.id) is not None
    return known and not any(":" in wrapper.name for wrapper in settings.wrappers)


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


def _constructors(found: str | EnvSpec) -> list[Callable[..., object]]:
    spec = registered(found) if isinstance(found, str) else found
    if not (spec and spec.entry_point):
        return []
    return [load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point]


def _fix(env_id: str, error: Exception) -> str:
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
    is_minatar = settings.id.startswith(MINATAR)
    try:
        if is_minatar:
            register_minatar()
        found = _find(settings.id)
        arguments = arguments_for(settings.kwargs, "env.kwargs", gym.make, *_constructors(found))
        # Gymnasium's checker only warns of what ours refuse, or fails before they can say why.
        env = with_interface_check(gym.make(found, **{"disable_env_checker": True} | arguments), settings.id)
    except Exception as error:
        cause = f"{_user_code.described(error)}{_fix(settings.id, error)}"
        raise ValueError(f"Cannot make the environment {settings.id!r} (env.id, env.kwargs): {cause}") from error
    return _ForgetStickyAction(env) if is_minatar else env


def make_env(settings: EnvSettings) -> gym.Env:
    """With its wrappers and our checks."""
    env, strict = _make_bare(settings), settings.strict is not False
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: env.close())
        for wrapper in settings.wrappers:
            env = _wrap(env, wrapper)
        if settings.mask_actions is not False:
            env = masks.into_info(env)
        for layer in layers(env):
            if strict:
                _refuse_running_statistics(layer)
            if isinstance(layer, FlattenObservation | FrameStackObservation):  # They cast what they get.
                layer.env = ObservationCheck(layer.env, strict=strict, final=False)
        stack.pop_all()
    return ObservationCheck(env, strict=strict, final=isinstance(env.observation_space, Box))


def has_time_limit(env: gym.Env) -> bool:
    return any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env))


def _wrap(env: gym.Env, wrapper: WrapperSettings) -> gym.Env:
    name = wrapper.name if ":" in wrapper.name else f"gymnasium.wrappers:{wrapper.name}"
    try:
        kind = _user_code.find(name)
        return kind(env, **arguments_for(wrapper.kwargs, "kwargs", kind))
    except Exception as error:
        cause = _user_code.described(error)
        raise ValueError(f"Cannot apply the wrapper {wrapper.name!r} (env.wrappers): {cause}") from error


def _refuse_running_statistics(layer: gym.Env) -> None:
    """They are in no checkpoint, so a resumed run and every evaluation would see other numbers."""
    keeps = any(isinstance(value, RunningMeanStd) for value in vars(layer).values())
    if keeps and getattr(layer, "update_running_mean", True):
        kind = "rewards" if isinstance(layer, NormalizeReward) else "observations"
        raise ValueError(
            f"{type(layer).__name__} keeps statistics that cannot be saved, and scores would be played without them. "
            f"Set env.normalize_{kind}=true in its place."
        )
