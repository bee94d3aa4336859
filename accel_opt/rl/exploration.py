"""ε-greedy acting, in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import schedules
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings.dqn import DqnSettings
from accel_opt.rl.settings.pqn import PqnSettings


def epsilon(options: DqnSettings | PqnSettings, steps: np.ndarray) -> np.ndarray:
    """For a plan."""
    falling = schedules.linear(steps=options.epsilon_steps, start=options.epsilon_start, end=options.epsilon_end)
    return falling(steps)  # type: ignore[arg-type, return-value]


def width(spaces: Spaces) -> int:
    """The columns of ``draws``."""
    return len(spaces.factors) or 1


def draws(spaces: Spaces, bits: jax.Array, epsilon: jax.Array) -> jax.Array:
    """A row for each step: a random number for each factor, or −1 if it does not explore.

    ``bits`` are uint32, with one column more.
    """
    explores = (bits[:, :1] >> 8) < epsilon * 2**24
    options = spaces.factors or spaces.action_size
    # How many of them a mask allows is known only when acting.
    bound = np.array(options if spaces.mask is None else 1 << 31, np.uint32)
    return jnp.where(explores, (bits[:, 1:] % bound).astype(np.int32), -1)


def actions(spaces: Spaces, greedy: jax.Array, drawn: jax.Array, observations: jax.Array) -> jax.Array:
    """``greedy``, or where a row of ``drawn`` explores, any of the allowed actions with equal chance."""
    random = drawn
    if spaces.mask is not None:
        allowed = jnp.split(observations[:, spaces.mask] != 0, spaces.factor_starts[1:], axis=1)
        random = jnp.stack([_nth(each, drawn[:, n]) for n, each in enumerate(allowed)], axis=1)
    return jnp.where(drawn.reshape(greedy.shape) < 0, greedy, random.reshape(greedy.shape))


def _nth(allowed: jax.Array, number: jax.Array) -> jax.Array:
    counts = allowed.cumsum(axis=1, dtype=np.int32)
    return jnp.argmax(counts > number[:, None] % jnp.maximum(counts[:, -1:], 1), axis=1).astype(np.int32)
