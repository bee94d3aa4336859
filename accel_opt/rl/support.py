"""Notices when a discounted return falls outside a categorical support, which would clip it.

A return is known only at its episode's end, if there is one. So each environment keeps the interval in which the rest
of its episode's return must lie, for all the returns that include it to fit. A return is outside when the interval
is empty, or when the episode terminates and it does not hold 0. That uses rewards alone, and raises no false alarm.
"""

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.rl.settings.dqn import DqnSettings

#: For each environment: how far the interval's ends have moved in from the support's, whether a return has been
#: outside, and the size of the largest reward. All begin at 0.
COLUMNS = 4
_ABOVE, _BELOW, _OUTSIDE, _LARGEST = range(COLUMNS)
# Of the support's width. Dividing by γ magnifies rounding, so a return at the very end needs room.
_TOLERANCE = 1e-3


def watched(
    options: DqnSettings,
    gamma: jax.Array,
    watch: jax.Array,
    rewards: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
) -> jax.Array:
    """``watch`` after these steps, which are by time and environment."""
    margin, gamma = _TOLERANCE * (options.v_max - options.v_min), jnp.maximum(gamma, 1e-6)
    bottom, top = options.v_min - margin, options.v_max + margin

    def step(watch: jax.Array, given: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        reward, last, cut = given
        high, low = (top - watch[:, _ABOVE] - reward) / gamma, (bottom + watch[:, _BELOW] - reward) / gamma
        outside = jnp.where(last, (high < 0) | (low > 0), (high < bottom) | (low > top))
        moved = jnp.where(last | cut | outside, 0, jnp.maximum(jnp.stack([top - high, low - bottom]), 0))
        kept = jnp.maximum(watch[:, _OUTSIDE:].T, jnp.stack([outside, jnp.abs(reward)]))
        return jnp.concatenate([moved, kept]).T, None

    return jax.lax.scan(step, watch, (rewards, terminated, truncated))[0]


def cut_short(watch: jax.Array, env: int) -> jax.Array:
    return watch.at[env, :_OUTSIDE].set(0)


def objection(options: DqnSettings, watch: jax.Array, env_id: str) -> str | None:
    values = np.asarray(watch)
    if not values[:, _OUTSIDE].any():
        return None
    largest = float(values[:, _LARGEST].max())
    bound = f", and so returns up to {largest / (1 - options.gamma):g}" if options.gamma < 1 else ""
    return (
        f"{env_id} gave a discounted return outside categorical DQN's support, which runs from agent.v_min = "
        f"{options.v_min:g} to agent.v_max = {options.v_max:g}. Rewards so far have sizes up to {largest:g}{bound}. "
        "Widen the support in a new run, or set agent.clip_returns=true to go on with clipped returns."
    )
