"""gymnax's environments as DeviceEnvs, for gymnax 0.0.9 and 1.x."""

import dataclasses
import importlib
from types import ModuleType

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from accel_opt import _checks
from accel_opt.rl.env_ids import spelled
from accel_opt.rl.envs.device_env import DeviceEnv, PyTree

_NEVER = 2**31 - 1


def _import() -> ModuleType:
    try:
        return importlib.import_module("gymnax")
    except ModuleNotFoundError as error:
        if error.name != "gymnax":
            raise
        raise ImportError("it needs gymnax. Install the extra `gymnax`.") from None


class GymnaxEnv(DeviceEnv):
    """Of ``kwargs``, those that name a field of the environment's ``EnvParams`` set it. The rest go to ``gymnax.make``.

    It calls ``reset_env`` and ``step_env``, since ``step`` resets at once and 0.0.9 loses the last observation by that.
    """

    def __init__(self, name: str, /, **kwargs: object) -> None:
        gymnax = _import()
        if (name := spelled(name, gymnax.registered_envs)) not in gymnax.registered_envs:
            raise ValueError(_checks.unknown("gymnax environment", name, gymnax.registered_envs))
        self._env, params = _make(gymnax, name, kwargs)
        self.max_episode_steps = int(params.max_steps_in_episode)
        self.action_space = _converted(self._env.action_space(params))
        # MinAtar's planes of 0 and 1 come as float32, which would take four times the room in a replay.
        self._is_binary = name.endswith("-MinAtar")
        self._params = params
        self.observation_space = self._true_observation_space()
        # 0.0.9 reports its time limit as termination, so it is given none. DiscountingChain observes the time as a
        # share of that limit, and does end there.
        if not hasattr(self._env, "is_truncated") and name != "DiscountingChain-bsuite":
            self._params = params.replace(max_steps_in_episode=_NEVER)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        observation, state = self._env.reset_env(key, self._params)
        return state, self._observed(observation)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, PyTree, jax.Array, jax.Array]:
        observation, state, reward, terminated, _ = self._env.step_env(key, state, action, self._params)
        return state, self._observed(observation), jnp.squeeze(reward), jnp.squeeze(terminated) != 0

    def _observed(self, observation: PyTree) -> PyTree:
        return observation != 0 if self._is_binary else observation

    def _true_observation_space(self) -> gym.Space:
        """Several environments declare another shape or dtype than they give."""
        declared = self._env.observation_space(self._params)
        given = jax.eval_shape(lambda: self.reset(jax.random.key(0))[1])
        if self._is_binary:
            return Box(0, 1, given.shape, np.bool_)
        if not hasattr(declared, "low"):
            return _converted(declared)
        fits = tuple(np.atleast_1d(declared.shape)) == given.shape
        low, high = (declared.low, declared.high) if fits else (-np.inf, np.inf)
        return Box(np.full(given.shape, low, np.float32), np.full(given.shape, high, np.float32))


def _make(gymnax: ModuleType, name: str, kwargs: dict[str, object]) -> tuple[PyTree, PyTree]:
    """The environment and its ``EnvParams``."""
    fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])} if kwargs else set()
    env, params = gymnax.make(name, **{key: value for key, value in kwargs.items() if key not in fields})
    return env, params.replace(**{key: value for key, value in kwargs.items() if key in fields})


def _converted(space: PyTree) -> gym.Space:
    """gymnax 0.0.9's own conversion fails for nested spaces."""
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "low"):
        return Box(np.full(space.shape, space.low, np.float32), np.full(space.shape, space.high, np.float32))
    if isinstance(space.spaces, dict):
        return gym.spaces.Dict({key: _converted(inner) for key, inner in space.spaces.items()})
    return gym.spaces.Tuple(map(_converted, space.spaces))
