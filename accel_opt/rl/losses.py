"""Losses as pure functions of graph variables, with a value for each sample; and their targets, in JAX.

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


def approx_kl(log_ratio: Variable) -> Variable:
    """Schulman's estimate (r − 1) − log r of KL(old ‖ new), which is never negative. r is new over old."""
    return T.exp(log_ratio) - 1 - log_ratio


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
    errors = _one_step(rewards, next_values, terminated, gamma) - values
    return _summed_back(errors, jnp.where(ended, 0, gamma * lam))


def lambda_returns(
    rewards: jax.Array, next_values: jax.Array, terminated: jax.Array, ended: jax.Array, gamma: float, lam: float
) -> jax.Array:
    """Gₜ = r + γ[(1 − λ)V(s′) + λGₜ₊₁], from arrays like those of ``advantages``. With V = max Q it is Peng's Q(λ).

    Where an episode or the rollout ends, λ is 0.
    """
    traces = jnp.where(jnp.asarray(ended).at[-1].set(True), 0, lam)
    return _summed_back(_one_step(rewards, (1 - traces) * next_values, terminated, gamma), gamma * traces)


def vtrace(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    ended: jax.Array,
    log_ratios: jax.Array,
    gamma: float,
    lam: float,
    rho_clip: float,
    trace_clip: float,
) -> tuple[jax.Array, jax.Array]:
    """V-trace's advantages, and its targets for the values, from arrays like those of ``advantages``.

    ``log_ratios`` are log w = log π − log μ, of the policy that learns and the one that acted. With ρ = min(ρ̄, w),
    c = λ·min(c̄, w) and the one-step error δ, the target is V + Δ, where Δₜ = ρδ + γcΔₜ₊₁. The advantage is
    ρ(δ + γλΔₜ₊₁).
    """
    ratios, carried = jnp.exp(log_ratios), jnp.where(ended, 0, gamma * lam)
    rhos, errors = jnp.minimum(ratios, rho_clip), _one_step(rewards, next_values, terminated, gamma) - values
    corrections = _summed_back(rhos * errors, carried * jnp.minimum(ratios, trace_clip))
    return rhos * (errors + carried * jnp.pad(corrections[1:], [(0, 1), (0, 0)])), values + corrections


def _one_step(rewards: jax.Array, next_values: jax.Array, terminated: jax.Array, gamma: float) -> jax.Array:
    return rewards + gamma * jnp.where(terminated, 0, next_values)


def _summed_back(terms: jax.Array, factors: jax.Array) -> jax.Array:
    """xₜ = termₜ + factorₜ·xₜ₊₁, with 0 past the end."""

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (estimate := step[0] + step[1] * later), estimate

    return jax.lax.scan(back, jnp.zeros_like(terms[0]), (terms, factors), reverse=True, unroll=cpu.unrolled())[1]
