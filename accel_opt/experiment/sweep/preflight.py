"""What would stop a valid config from starting, as far as that shows without making its environment."""

import functools
import importlib.util

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, parse_env_id

from accel_opt import _user_code
from accel_opt.experiment.config import Config, ConfigError

# Namespaces whose ids are registered only when a run imports their package.
_PACKAGES = {
    "ALE": ("ale_py", "Install the extra `atari`"),
    "MinAtar": ("minatar", "Run `pip install minatar`"),
    "gymnax": ("gymnax", "Install the extra `gymnax`"),
}


def check(config: Config, ranks: int, source: str) -> None:
    for key, name in config.own_code():
        check_module(key, name, source)
    if fault := config.fault_on(ranks) or _fault_in_id(config.env.id):
        raise ConfigError(f"{source}: {fault}")


def check_module(key: str, name: str, source: str) -> None:
    """The user's own modules are found but not imported, since they may start anything."""
    try:
        _user_code.require_module(name.partition(":")[0])
    except ValueError as error:
        raise ConfigError(f"{source}: {key} names {name!r}, but {error}") from None


@functools.cache
def _fault_in_id(env_id: str) -> str | None:
    if ":" in env_id:
        return None
    try:
        namespace, name, version = parse_env_id(env_id)
        if needs := _PACKAGES.get(str(namespace)):
            package, fix = needs
            return None if importlib.util.find_spec(package) else f"env.id {env_id!r} needs {package}. {fix}."
        if version is not None or find_highest_version(namespace, name) is None:
            gym.spec(env_id)
    except gym.error.Error as error:
        return f"env.id is {env_id!r}: {error}"
    return None
