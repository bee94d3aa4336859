"""Environment ids, spelled as they are registered."""

import contextlib
import importlib

import gymnasium as gym

GYMNAX = "gymnax/"
_NAMESPACES = {"ale": "ALE", "minatar": "MinAtar"}


def register_minatar() -> None:
    if not any(spec.namespace == "MinAtar" for spec in gym.registry.values()):
        importlib.import_module("minatar.gym").register_envs()


def as_registered(env_id: str) -> str:
    """``env_id`` in its own letter case. One that is unknown, or follows a user's module, stays as it is."""
    namespace, slash, name = env_id.partition("/")
    if env_id.lower().startswith(GYMNAX):
        return GYMNAX + name  # Importing gymnax takes seconds, so the name is looked up only when it is made.
    if slash and (namespace := _NAMESPACES.get(namespace.lower(), "")):
        env_id = f"{namespace}/{name}"
        with contextlib.suppress(ImportError):  # A run's report can be read without its environment.
            if namespace == "ALE":
                importlib.import_module("ale_py")
            else:
                register_minatar()
    alike = [known for known in gym.registry if known.lower() == env_id.lower()]
    return alike[0] if len(alike) == 1 else env_id


def caseless(env_id: str) -> str:
    """The same for every spelling of an id, whether or not its package is installed. A user's module keeps its case."""
    return env_id if ":" in env_id else env_id.lower()
