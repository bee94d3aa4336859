"""Gymnasium's classic control tasks in float32, from their equations of motion.

The state is one small vector and a reset is one draw, so that a batch of steps compiles to a few kernels. The
constructors take the arguments that Gymnasium's do. The time limits come from Gymnasium's registry.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from accel_opt.rl.envs.device_env import DeviceEnv

_Transition = tuple[jax.Array, jax.Array, jax.Array | float, jax.Array | bool]


def _within(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _wrapped(angle: jax.Array) -> jax.Array:
    """The same angle between -π and π, where float32 is finest."""
    return angle - math.tau * jnp.round(angle / math.tau)


class CartPole(DeviceEnv):
    """A pole hinged on a cart, without friction (Barto, Sutton and Anderson, 1983). The state is (x, ẋ, θ, θ̇).

    With the whole mass M, and the pole's mass m and half length l:

        M ẍ + m l cos θ θ̈ = F + m l θ̇² sin θ
        cos θ ẍ + 4/3 l θ̈ = g sin θ
    """

    _TRACK, _TILT = 2.4, math.radians(12)
    observation_space = _within(2 * _TRACK, math.inf, 2 * _TILT, math.inf)
    action_space = Discrete(2)

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self._only_punish = bool(sutton_barto_reward)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> _Transition:
        mass, moment, reach, gravity, seconds = 1.1, 0.1 * 0.5, 4 / 3 * 0.5, 9.8, 0.02
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push, fall = 20.0 * action - 10.0 + moment * spin**2 * sin, gravity * sin
        determinant = mass * reach - moment * cos**2
        acceleration = (reach * push - moment * cos * fall) / determinant
        angular_acceleration = (mass * fall - cos * push) / determinant
        state = state + seconds * jnp.stack([speed, acceleration, spin, angular_acceleration])
        fallen = (jnp.abs(state[0]) > self._TRACK) | (jnp.abs(state[2]) > self._TILT)
        return state, state, jnp.where(fallen, -1.0, 0.0) if self._only_punish else 1.0, fallen


class Acrobot(DeviceEnv):
    """Two hanging links with a motor between them (Sutton and Barto, 1998). The state is (θ₁, θ₂, θ̇₁, θ̇₂).

    Each link has length, mass and moment of inertia 1, and its centre of mass halfway along. That leaves:

        (7/2 + cos θ₂) θ̈₁ + (5/4 + cos θ₂ / 2) θ̈₂ = (θ̇₁ + θ̇₂/2) θ̇₂ sin θ₂ - 3/2 g sin θ₁ - g/2 sin(θ₁ + θ₂)
        (5/4 + cos θ₂ / 2) θ̈₁ + 5/4 θ̈₂ = τ - θ̇₁²/2 sin θ₂ - g/2 sin(θ₁ + θ₂)
    """

    _FASTEST = (4 * math.pi, 9 * math.pi)
    observation_space = _within(1, 1, 1, 1, *_FASTEST)
    action_space = Discrete(3)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self._observe(state)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> _Transition:
        torque, seconds = action - 1.0, 0.2
        k1 = self._rates(state, torque)  # One step of the classic Runge-Kutta method.
        k2 = self._rates(state + seconds / 2 * k1, torque)
        k3 = self._rates(state + seconds / 2 * k2, torque)
        k4 = self._rates(state + seconds * k3, torque)
        state = state + seconds / 6 * (k1 + 2 * (k2 + k3) + k4)
        limits = np.array([math.inf, math.inf, *self._FASTEST], np.float32)
        state = jnp.where(np.isinf(limits), _wrapped(state), jnp.clip(state, -limits, limits))
        observation = self._observe(state)
        cos1, sin1, cos2, sin2 = observation[:4]
        is_up = sin1 * sin2 - cos1 * cos2 - cos1 > 1  # The height of the tip.
        return state, observation, is_up - 1.0, is_up

    @staticmethod
    def _rates(state: jax.Array, torque: jax.Array) -> jax.Array:
        gravity = 9.8
        angle1, angle2, spin1, spin2 = state
        sin2, cos2 = jnp.sin(angle2), jnp.cos(angle2)
        weight2 = gravity / 2 * jnp.sin(angle1 + angle2)
        force1 = (spin1 + spin2 / 2) * spin2 * sin2 - 1.5 * gravity * jnp.sin(angle1) - weight2
        force2 = torque - spin1**2 / 2 * sin2 - weight2
        inertia1, coupling, inertia2 = 3.5 + cos2, 1.25 + cos2 / 2, 1.25
        determinant = inertia1 * inertia2 - coupling**2
        acceleration1 = (inertia2 * force1 - coupling * force2) / determinant
        acceleration2 = (inertia1 * force2 - coupling * force1) / determinant
        return jnp.stack([spin1, spin2, acceleration1, acceleration2])

    @staticmethod
    def _observe(state: jax.Array) -> jax.Array:
        angle1, angle2, spin1, spin2 = state
        return jnp.stack([jnp.cos(angle1), jnp.sin(angle1), jnp.cos(angle2), jnp.sin(angle2), spin1, spin2])


class _Valley(DeviceEnv):
    """A car too weak to drive straight up the hill sin 3x (Moore, 1990). The state is (x, ẋ)."""

    _WALL, _EDGE, _FASTEST = -1.2, 0.6, 0.07
    observation_space = Box(np.array([_WALL, -_FASTEST], np.float32), np.array([_EDGE, _FASTEST], np.float32))

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self._goal_velocity = float(goal_velocity)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def _drive(self, state: jax.Array, thrust: jax.Array, goal: float) -> tuple[jax.Array, jax.Array]:
        """The next state, and whether it has reached the goal."""
        place, speed = state
        speed = jnp.clip(speed + thrust - 0.0025 * jnp.cos(3 * place), -self._FASTEST, self._FASTEST)
        place = jnp.clip(place + speed, self._WALL, self._EDGE)
        state = jnp.stack([place, jnp.where(place > self._WALL, speed, jnp.maximum(speed, 0))])
        return state, (state[0] >= goal) & (state[1] >= self._goal_velocity)


class MountainCar(_Valley):
    action_space = Discrete(3)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> _Transition:
        state, arrived = self._drive(state, 0.001 * (action - 1), goal=0.5)
        return state, state, -1.0, arrived


class MountainCarContinuous(_Valley):
    action_space = _within(1)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> _Transition:
        state, arrived = self._drive(state, 0.0015 * action[0], goal=0.45)
        return state, state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived


class Pendulum(DeviceEnv):
    """A rod of length and mass 1, to be swung up to θ = 0: θ̈ = 3/2 g sin θ + 3 τ. The state is (θ, θ̇)."""

    _FASTEST = 8.0
    observation_space = _within(1, 1, _FASTEST)
    action_space = _within(2)

    def __init__(self, g: float = 10.0) -> None:
        self._gravity = float(g)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        limits = np.array([math.pi, 1], np.float32)
        state = jax.random.uniform(key, (2,), minval=-limits, maxval=limits)
        return state, self._observe(state)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> _Transition:
        (angle, spin), torque, seconds = state, action[0], 0.05
        cost = angle**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = spin + seconds * (1.5 * self._gravity * jnp.sin(angle) + 3 * torque)
        spin = jnp.clip(spin, -self._FASTEST, self._FASTEST)
        state = jnp.stack([_wrapped(angle + seconds * spin), spin])
        return state, self._observe(state), -cost, False

    @staticmethod
    def _observe(state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


#: By id: the class in ``gymnasium.envs.classic_control``, and ours in its place.
TWINS: dict[str, tuple[str, type[DeviceEnv]]] = {
    "Acrobot-v1": ("acrobot:AcrobotEnv", Acrobot),
    "CartPole-v0": ("cartpole:CartPoleEnv", CartPole),
    "CartPole-v1": ("cartpole:CartPoleEnv", CartPole),
    "MountainCar-v0": ("mountain_car:MountainCarEnv", MountainCar),
    "MountainCarContinuous-v0": ("continuous_mountain_car:Continuous_MountainCarEnv", MountainCarContinuous),
    "Pendulum-v1": ("pendulum:PendulumEnv", Pendulum),
}
