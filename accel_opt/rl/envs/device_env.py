"""The base class of environments written in JAX. It does not import JAX: every environment worker looks here."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium as gym

from accel_opt import _user_code

if typing.TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike

#: Arrays, alone or in tuples, dicts and other pytrees. JAX has no type for these.
PyTree: TypeAlias = Any


class DeviceEnv(abc.ABC):
    """One environment as two pure JAX functions, which are compiled into the training loop.

    Write it without a batch axis: the trainer batches it, counts time and resets it. All that changes belongs in the
    state, a pytree of arrays whose shapes stay the same. Name the class as ``env.id: my_module:MyEnv``, and
    ``env.kwargs`` go to its constructor. The three attributes may be set on the class or in the constructor. An action
    mask is the key ``action_mask`` of a Dict observation, or what a method ``action_masks(state)`` returns.
    """

    observation_space: gym.Space
    action_space: gym.Space
    #: An episode is cut off after so many steps, and its value is bootstrapped. None: never.
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """An episode's first state and observation."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, PyTree, ArrayLike, ArrayLike]:
        """The next state, its observation, the reward, and whether the episode has ended, the time limit aside."""

    def episode_info(self, state: PyTree) -> Mapping[str, ArrayLike]:
        """Numbers for the log, such as ``{"is_success": ...}``, given the state in which an episode has ended."""
        return {}


def users_maker(env_id: str) -> Callable[..., DeviceEnv] | None:
    """What ``module:name`` names, if that is a DeviceEnv class or a function annotated to return one."""
    module, colon, name = env_id.partition(":")
    if not colon:
        return None
    try:
        maker = getattr(_user_code.import_module(module), name, None)
    except ValueError:
        return None  # Making the environment reports it.
    return maker if _makes_device_env(maker) else None


def _makes_device_env(maker: object) -> bool:
    if isinstance(maker, functools.partial):
        return _makes_device_env(maker.func)
    if inspect.isfunction(maker):
        with contextlib.suppress(NameError):  # An annotation that only a type checker can resolve.
            maker = typing.get_type_hints(maker).get("return")
    return inspect.isclass(maker) and DeviceEnv in getattr(maker, "__mro__", ())
