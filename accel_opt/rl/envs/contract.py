"""Holds an environment to Gymnasium's interface and to its own spaces, before a cast could hide a breach."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.faults import DataError, not_finite

SPACES = ("observation_space", "action_space")
_OLD_GYM = (
    "The environment {id} has the interface of the old Gym: {cause}. In Gymnasium, reset(seed=, options=) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)."
)

_Arrays = Box | Discrete | MultiDiscrete | MultiBinary
Stepped = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The outermost wrapper first, and the environment itself last."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def with_interface_check(env: gym.Env, env_id: str) -> gym.Env:
    """The check goes beneath Gymnasium's wrappers, which would fail first. A user's own may be an adapter."""
    if isinstance(env, gym.Wrapper) and type(env).__module__.startswith("gymnasium."):
        env.env = with_interface_check(env.env, env_id)
        return env
    return _InterfaceCheck(env, env_id)


class Unlisted(gym.Wrapper):
    """A wrapper of ours."""

    @property
    def spec(self) -> gym.envs.registration.EnvSpec | None:  # type: ignore[override]
        """A wrapper's own would list it, and Gymnasium could then not make the environment again."""
        return self.env.spec


class _InterfaceCheck(Unlisted):
    def __init__(self, env: gym.Env, env_id: str) -> None:
        super().__init__(env)
        self._id = env_id
        for name in SPACES:
            if not isinstance(space := getattr(env, name, None), gym.Space):
                raise ValueError(f"its {name} must be one of gymnasium.spaces, not {space!r}.")
        try:
            inspect.signature(env.reset).bind(seed=0, options=None)
        except TypeError:
            raise self._old("its reset does not take the arguments seed and options") from None

    def _old(self, cause: str) -> DataError:
        return DataError(_OLD_GYM.format(id=self._id, cause=cause))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise self._old("its reset returns no info")
        return result

    def step(self, action: object) -> Stepped:
        result = self.env.step(action)
        if (count := len(result) if isinstance(result, tuple | list) else 1) != 5:
            raise self._old(f"its step returns {count} values")
        return result


class ObservationCheck(Unlisted):
    """For where observations are about to be cast: to their space's dtypes, or if ``final`` to an agent's.

    Unless ``strict``, only NaN and infinity are refused.
    """

    def __init__(self, env: gym.Env, *, strict: bool, final: bool) -> None:
        super().__init__(env)
        self._space, self._strict, self._final = env.observation_space, strict, final
        self._usual = (self._space.shape, self._space.dtype) if isinstance(self._space, Box) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._checked(observation), info

    def step(self, action: object) -> Stepped:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._checked(observation), reward, terminated, truncated, info

    def _checked(self, observation: object) -> object:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._usual:
            return observation
        return self._fitted(self._space, observation, "an observation")

    def _fitted(self, space: gym.Space, value: object, name: str) -> object:
        if isinstance(space, Dict):
            if not isinstance(value, Mapping) or not value.keys() >= space.keys():
                raise UnfitValueError(name, f"is no dict with its space's keys {list(space.keys())}")
            return {key: self._fitted(inner, value[key], f"{name}[{key!r}]") for key, inner in space.items()}
        if isinstance(space, Tuple):
            if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
                raise UnfitValueError(name, f"is no tuple of {len(space)}, as its space is")
            return tuple(self._fitted(inner, value[n], f"{name}[{n}]") for n, inner in enumerate(space.spaces))
        return self._array(space, value, name) if isinstance(space, _Arrays) else value

    def _array(self, space: _Arrays, value: object, name: str) -> np.ndarray:
        array, dtype, shape = _numbers(value, name), np.dtype(space.dtype), space.shape or ()
        if array.squeeze().shape == tuple(length for length in shape if length != 1):
            array = array.reshape(shape)
        elif self._strict:
            raise UnfitValueError(f"{name} of shape {array.shape}", f"does not fit its space's {shape}")
        if dtype.kind == "f" or (self._final and dtype not in (np.uint8, np.bool_)):
            return array
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            raise UnfitValueError(*not_finite(float(array[~finite][0]), is_observation=True))
        cast = array.astype(np.uint8 if self._final else dtype)
        if self._strict:
            lost, holder = cast != array, f"of {dtype}"
            if isinstance(space, Discrete | MultiDiscrete):
                count = space.n if isinstance(space, Discrete) else space.nvec
                lost, holder = lost | (array < space.start) | (array >= space.start + count), str(space)
            elif isinstance(space, MultiBinary):  # It may yet be cast to bytes.
                lost, holder = lost | (array < 0), str(space)
            if lost.any():
                raise UnfitValueError(f"{name} with {array[lost][0]:g}", f"its space {holder} cannot hold")
        return cast[()]


def _numbers(value: object, name: str) -> np.ndarray:
    try:
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    except ValueError:  # Its parts differ in length.
        pass
    raise UnfitValueError(f"{name} {value!r:.60}", "does not consist of numbers")


def as_reward(value: object) -> float:
    """It may come in an array."""
    if (array := _numbers(value, "the reward")).size != 1:
        raise UnfitValueError(f"a reward of shape {array.shape}", "is not one number")
    return array.item()
