"""Environment ids. No other code knows that their letter case is free."""

import contextlib
import importlib
from collections.abc import Iterable

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, get_env_id

ATARI, GYMNAX, MINATAR = "ALE/", "gymnax/", "MinAtar/"


def register_minatar() -> None:
    if not any(known.startswith(MINATAR) for known in gym.registry):
        importlib.import_module("minatar.gym").register_envs()


def spelled(name: str, known: Iterable[str]) -> str:
    """``name`` as the only one of ``known`` that differs from it in letter case at most; or else as it is."""
    alike = {each for each in known if each.lower() == name.lower()}
    return alike.pop() if len(alike) == 1 else name


def _with_namespace(env_id: str) -> str:
    namespace, slash, name = env_id.partition("/")
    return spelled(namespace + slash, (ATARI, GYMNAX, MINATAR)) + name


def is_atari(env_id: str) -> bool:
    return _with_namespace(env_id).startswith(ATARI)


def as_registered(env_id: str) -> str:
    """``env_id`` in its own letter case. One that is unknown, or follows a user's module, stays as it is.

    So does the name after ``gymnax/``, until it is made: importing gymnax takes seconds, and starts JAX.
    """
    env_id = _with_namespace(env_id)
    with contextlib.suppress(ImportError):  # A run's report can be read without its environment.
        if env_id.startswith(ATARI):
            importlib.import_module("ale_py")
        elif env_id.startswith(MINATAR):
            register_minatar()
    return spelled(env_id, [*gym.registry, *map(_unversioned, gym.registry.values())])


def caseless(env_id: str) -> str:
    """The same for every spelling of an id, whether or not its package is installed. A user's module keeps its case."""
    return env_id if ":" in env_id else env_id.lower()


def registered(env_id: str) -> EnvSpec | None:
    """Gymnasium's entry. For an id without a version, the latest."""
    versions = (spec for spec in gym.registry.values() if _unversioned(spec) == env_id)
    return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)


def _unversioned(spec: EnvSpec) -> str:
    return get_env_id(spec.namespace, spec.name, None)
