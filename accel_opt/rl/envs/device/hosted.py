"""A device environment as a Gymnasium one, for the host driver, wrappers, workers and evaluation."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from accel_opt.rl.envs.device import spaces
from accel_opt.rl.envs.device.checked import CheckedEnv, in_32_bits
from accel_opt.rl.envs.device.loading import load
from accel_opt.rl.envs.device_env import DeviceEnv, PyTree, users_maker
from accel_opt.rl.settings import EnvSettings


def make(settings: EnvSettings) -> gym.Env:
    compiled = _compile(settings.to_json(), users_maker(settings.id))
    env, limit = _HostedEnv(compiled), compiled.env.max_episode_steps
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)


class _Compiled:
    """Reset and step for the CPU, where a single small step is quickest. Each carries its random key along."""

    def __init__(self, env: CheckedEnv) -> None:
        self.env = env
        try:
            device = jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
            device = jax.local_devices()[0]
        with in_32_bits():
            self.action_dtype = jax.dtypes.canonicalize_dtype(env.action_space.dtype)
            there = jax.sharding.SingleDeviceSharding(device)
            seed = jax.ShapeDtypeStruct((2,), np.uint32)
            action = jax.ShapeDtypeStruct(env.action_space.shape, self.action_dtype)
            carry = jax.eval_shape(self._reset, seed)[0]
            self.reset = jax.jit(self._reset, out_shardings=there).lower(seed).compile()
            self.step = jax.jit(self._step, out_shardings=there).lower(carry, action).compile()

    def _reset(self, seed: jax.Array) -> tuple[PyTree, list[jax.Array]]:
        seed, key = _split(seed)
        state, observation = self.env.own_reset(key)
        return (seed, state), self._parts(observation)

    def _step(self, carry: PyTree, action: jax.Array) -> tuple[PyTree, list[jax.Array], jax.Array, jax.Array, PyTree]:
        seed, key = _split(carry[0])
        state, observation, reward, terminated = self.env.own_step(key, carry[1], action)
        report = self.env.report(state) if self.env.reported else None
        return (seed, state), self._parts(observation), reward, terminated, report

    def _parts(self, observation: PyTree) -> list[jax.Array]:
        return [array for _, array, _ in spaces.parts(self.env.observation_space, observation, "the observation")]


def _split(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    later, now = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"))
    return jax.random.key_data(later), now


@functools.lru_cache(maxsize=8)
def _compile(settings: str, maker: Callable[..., DeviceEnv] | None) -> _Compiled:
    """Copies of an environment share one compilation. ``maker`` tells a class from its redefinition."""
    return _Compiled(load(EnvSettings.from_json(settings)))


class _HostedEnv(gym.Env):
    def __init__(self, compiled: _Compiled) -> None:
        self.observation_space, self.action_space = compiled.env.observation_space, compiled.env.action_space
        self._compiled = compiled
        self._carry: PyTree = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[PyTree, dict]:
        super().reset(seed=seed)
        self._carry, parts = self._compiled.reset(self.np_random.integers(2**32, size=2, dtype=np.uint32))
        return spaces.assemble(self.observation_space, iter(parts)), {}

    def step(self, action: np.ndarray | int) -> tuple[PyTree, float, bool, bool, dict]:
        if self._carry is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        action = np.asarray(action, self._compiled.action_dtype)
        self._carry, parts, reward, terminated, report = self._compiled.step(self._carry, action)
        # A time limit may end the episode at any step.
        info = {} if report is None else dict(zip(self._compiled.env.reported, report.tolist(), strict=True))
        return spaces.assemble(self.observation_space, iter(parts)), float(reward), bool(terminated), False, info
