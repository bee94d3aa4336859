"""Finds the device environment that settings name, and says why if there is none."""

import functools
import inspect
import numbers
from collections.abc import Callable

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from accel_opt import _user_code
from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.env_ids import GYMNAX, registered
from accel_opt.rl.envs.device.checked import CheckedEnv, in_32_bits
from accel_opt.rl.envs.device.classic_control import TWINS
from accel_opt.rl.envs.device.from_gymnax import GymnaxEnv
from accel_opt.rl.envs.device.spaces import MisfitError
from accel_opt.rl.envs.device_env import DeviceEnv, users_maker
from accel_opt.rl.envs.isolation import Globals, keeping_globals
from accel_opt.rl.settings import EnvSettings

_LIMIT = "max_episode_steps"
# Time is counted in int32.
_LONGEST = 2**31 - 1


def obstacle(settings: EnvSettings, *, trusting: bool = False) -> str | None:
    """Why these settings cannot run on the device, as a clause. None if they can.

    ``trusting`` takes a user's `module:name` for a DeviceEnv, and so imports nothing.
    """
    if not (settings.id.startswith(GYMNAX) or (":" in settings.id if trusting else users_maker(settings.id))):
        if not (spec := _twin_spec(settings.id)):
            return f"{settings.id} has no device version"
        known = [_LIMIT, *inspect.signature(TWINS[spec.id][1]).parameters]
        if unknown := [name for name in spec.kwargs | settings.kwargs if name not in known]:
            return f"the device version of {settings.id} takes no env.kwargs.{unknown[0]}"
    if settings.wrappers:
        return "env.wrappers are Gymnasium's"
    if settings.workers:
        return "env.workers step environments on the host"
    if settings.actor_learner is True:
        return "env.actor_learner is true"
    return None


def load(settings: EnvSettings) -> CheckedEnv:
    """Makes the environment and checks it. Wrappers and workers are not looked at: ask ``obstacle`` first."""
    users = users_maker(settings.id)
    env, limit = _make(settings, users)
    try:
        checked = CheckedEnv(env, _time_limit(getattr(env, _LIMIT, None) if limit is None else limit), settings)
        if users:
            checked.check_first_observations()
    except ValueError as error:
        raise ValueError(f"Cannot use the environment {settings.id!r}: {str(error).rstrip('.')}.") from error
    return checked


def _twin_spec(env_id: str) -> EnvSpec | None:
    """Gymnasium's entry, if we have a twin of it and nobody has registered another class or wrappers in its place."""
    if not (spec := registered(env_id)) or spec.id not in TWINS or spec.additional_wrappers:
        return None
    entry = spec.entry_point
    if inspect.isclass(entry):
        entry = f"{entry.__module__}:{entry.__qualname__}"
    return spec if entry == f"gymnasium.envs.classic_control.{TWINS[spec.id][0]}" else None


def _make(settings: EnvSettings, maker: Callable[..., DeviceEnv] | None) -> tuple[DeviceEnv, object]:
    """The environment, and the time limit that overrides its own."""
    spec = None
    if settings.id.startswith(GYMNAX):
        maker = functools.partial(GymnaxEnv, settings.id.removeprefix(GYMNAX))
    elif not maker:
        if not (spec := _twin_spec(settings.id)):
            raise ValueError(f"{settings.id} has no device version.")
        maker = TWINS[spec.id][1]
    try:
        kwargs = arguments_for(settings.kwargs, "env.kwargs", maker, gym.make)
        limit = kwargs.get(_LIMIT)
        if spec:
            kwargs, limit = spec.kwargs | kwargs, spec.max_episode_steps if limit is None else limit
        for name in {_LIMIT, "render_mode"} - inspect.signature(maker).parameters.keys():
            kwargs.pop(name, None)  # These are gymnasium.make's own, unless the constructor asks for them.
        # What the constructor draws must be the same on every rank, and again when the run is scored or resumed.
        with in_32_bits(), keeping_globals(), Globals(0, _user_code.folder_of(settings.id)):
            env = maker(**kwargs)
    except Exception as error:
        cause = _user_code.described(error)
        raise ValueError(f"Cannot make the environment {settings.id!r} (env.id, env.kwargs): {cause}") from error
    return env, limit


def _time_limit(limit: object) -> int | None:
    if limit is None or limit == -1:  # Gymnasium's way to lift a limit.
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or not 1 <= int(limit) <= _LONGEST:
        raise MisfitError(f"{_LIMIT} must be an integer from 1 to {_LONGEST}, or -1 for no limit, not {limit!r}")
    return int(limit)
