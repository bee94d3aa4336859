"""Losses as pure functions of graph variables, with a value for each sample.

Names ending in ``_tm1`` are from before the transition and those in ``_t`` from after it. ``discount_t`` is
γᵏ for a k-step reward, or 0 where the episode terminated.
"""

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T, cpu
from accel_opt.graph.library import Variable, disconnected_grad

#: Keeps every transition drawable.
PRIORITY_FLOOR = np.float32(1e-6)


def q_learning(
    q_tm1: Variable, r_t: Variable, discount_t: Variable, q_t: Variable, huber: float | None
) -> tuple[Variable, Variable]:
    """The losses and priorities of δ = r + discount·q_t − q_tm1."""
    size = abs(disconnected_grad(r_t + discount_t * q_t) - q_tm1)
    if huber is None:
        return size**2 / 2, size + PRIORITY_FLOOR
    return T.switch(size <= huber, size**2 / 2, huber * (size - huber / 2)), T.minimum(size, huber) + PRIORITY_FLOOR


def project(probabilities: Variable, points: Variable, atoms: np.ndarray) -> Variable:
    """Share the mass at each of ``points`` between the two nearest of the evenly spaced ``atoms``."""
    spacing = (atoms[-1] - atoms[0]) / np.float32(len(atoms) - 1)
    distances = abs(T.clip(points, atoms[0], atoms[-1])[:, None, :] - atoms[None, :, None]) / spacing
    return (T.maximum(1 - distances, 0) * probabilities[:, None, :]).sum(axis=-1)


def categorical_q_learning(
    logp_tm1: Variable, r_t: Variable, discount_t: Variable, logp_t: Variable, atoms: np.ndarray
) -> tuple[Variable, Variable]:
    """The cross-entropy to the projected target, and as priority the KL divergence from it.

    The log-probabilities are (sample, atom).
    """
    points = r_t[:, None] + discount_t[:, None] * atoms
    target = disconnected_grad(project(T.exp(logp_t), points, atoms))
    cross_entropy = -(target * logp_tm1).sum(axis=-1)
    entropy = -(target * T.log(T.maximum(target, np.float32(1e-30)))).sum(axis=-1)
    return cross_entropy, T.maximum(cross_entropy - entropy, PRIORITY_FLOOR)


def policy_gradient(log_prob: Variable, advantage: Variable) -> Variable:
    return -advantage * log_prob


def clipped_surrogate(log_prob: Variable, old_log_prob: Variable, advantage: Variable, clip: Variable) -> Variable:
    """PPO's objective, negated."""
    ratio = T.exp(log_prob - old_log_prob)
    plain, clipped = ratio * advantage, T.clip(ratio, 1 - clip, 1 + clip) * advantage
    # Not T.minimum: where its operands tie, as they mostly do here, some versions send the gradient to both.
    return -T.switch(plain <= clipped, plain, clipped)


def advantages(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    ended: jax.Array,
    gamma: float,
    lam: float,
) -> jax.Array:
    """Generalized advantage estimates, in JAX, from arrays of (time, environment).

    ``next_values`` are those of the observations that the steps truly reached, also at a time limit.
    """

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (estimate := step[0] + step[1] * later), estimate

    errors = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    return jax.lax.scan(
        back, jnp.zeros_like(errors[0]), (errors, jnp.where(ended, 0, gamma * lam)), reverse=True, unroll=cpu.unrolled()
    )[1]
