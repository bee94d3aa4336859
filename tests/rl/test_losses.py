"""Losses against references that are written as loops, from the papers' formulas; and against rlax."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from accel_opt.graph import lib
from accel_opt.graph.residency import wide_types
from accel_opt.rl import losses
from tests.reference import evaluate


@pytest.mark.parametrize(
    ("huber", "expected", "priorities", "slopes"),
    [(1, [0.125, 4, 0], [0.5, 1, 0], [-0.5, -1, 0]), (None, [0.125, 10.125, 0], [0.5, 4.5, 0], [-0.5, -4.5, 0])],
)
def test_q_learning(huber, expected, priorities, slopes):
    def build(q_tm1, q_t):
        each, priority = losses.q_learning(q_tm1, np.ones(3), np.array([0.9, 0.9, 0]), q_t, huber)
        return each, priority, *lib.grad(each.sum(), [q_tm1, q_t], disconnected_inputs="ignore")

    each, priority, gradient, target_gradient = evaluate(build, np.array([5.0, 1, 1]), np.full(3, 5.0))
    np.testing.assert_allclose(
        [each, priority - losses.PRIORITY_FLOOR, gradient], [expected, priorities, slopes], atol=1e-9
    )
    assert not target_gradient.any()


def test_categorical_q_learning(rng):
    atoms = np.linspace(-10, 10, 51)
    logp_tm1, logp_t = scipy.special.log_softmax(rng.normal(size=(2, 6, 51)) * 3, axis=-1)
    # On an atom, between two, beyond either end, and not moved at all.
    rewards, discounts = np.array([0.4, 0.5, 30, -30, 0, -1.3]), np.array([0, 0, 0.9, 0.9, 1, 0.97])
    target = np.zeros((6, 51))
    for row, atom in np.ndindex(6, 51):
        place = (np.clip(rewards[row] + discounts[row] * atoms[atom], -10, 10) + 10) / 0.4
        low, mass = min(int(place), 49), np.exp(logp_t[row, atom])
        target[row, low : low + 2] += mass * (low + 1 - place), mass * (place - low)
    each, priorities = evaluate(
        lambda *args: losses.categorical_q_learning(*args, atoms), logp_tm1, rewards, discounts, logp_t
    )
    np.testing.assert_allclose(each, -(target * logp_tm1).sum(1), rtol=1e-9)
    np.testing.assert_allclose(priorities, scipy.stats.entropy(target, np.exp(logp_tm1), axis=1), rtol=1e-7)


def test_clipped_surrogate():
    def build(log_prob, advantage):
        each = losses.clipped_surrogate(log_prob, 0, advantage, np.float64(0.2))
        return each, lib.grad(each.sum(), log_prob)

    each, gradient = evaluate(build, np.log([1, 1.5, 1.5, 0.5, 0.5]), np.array([2.0, 2, -2, 2, -2]))
    np.testing.assert_allclose([each, gradient], [[-2, -2.4, 3, -1, 1.6], [-2, 0, 3, -1, 0]])


@pytest.fixture
def steps(rng):
    """Rewards, values, next values, terminations and ends. Only where an episode ends do the two values part."""
    rewards, values, next_values = rng.normal(size=(3, 12, 4))
    ended = rng.random((12, 4)) < 0.3
    terminated = ended & (rng.random((12, 4)) < 0.5)
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])
    assert terminated.any() and (ended & ~terminated).any()
    return rewards, values, next_values, terminated, ended


@pytest.mark.graphless
def test_advantages(steps):
    rewards, values, next_values, terminated, ended = steps
    expected = np.zeros((12, 4))
    for t, env in np.ndindex(12, 4):
        for k in range(t, 12):
            bootstrap = 0 if terminated[k, env] else 0.9 * next_values[k, env]
            expected[t, env] += (0.9 * 0.7) ** (k - t) * (rewards[k, env] + bootstrap - values[k, env])
            if ended[k, env]:
                break
    with wide_types():
        estimates = losses.advantages(rewards, values, next_values, terminated, ended, 0.9, 0.7)
    np.testing.assert_allclose(estimates, expected)


@pytest.mark.graphless
@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_lambda_returns_are_a_mean_of_n_step_returns(steps, lam):
    rewards, _, next_values, terminated, ended = steps
    expected = np.zeros((12, 4))
    for t, env in np.ndindex(12, 4):
        last = next(k for k in range(t, 12) if ended[k, env] or k == 11)
        for k in range(t, last + 1):
            paid = sum(0.9 ** (j - t) * rewards[j, env] for j in range(t, k + 1))
            n_step = paid + (0 if terminated[k, env] else 0.9 ** (k + 1 - t) * next_values[k, env])
            expected[t, env] += lam ** (k - t) * (1 if k == last else 1 - lam) * n_step
    with wide_types():
        np.testing.assert_allclose(losses.lambda_returns(rewards, next_values, terminated, ended, 0.9, lam), expected)


@pytest.mark.graphless
@pytest.mark.parametrize(("lam", "rho_clip"), [(1.0, 1.0), (0.7, 2.0)])
def test_vtrace_is_rlaxs(steps, rng, lam, rho_clip):
    """rlax has one discount, so at a time limit the value that was reached goes into its reward."""
    import rlax

    (rewards, values, next_values, terminated, ended), log_ratios = steps, rng.normal(size=(12, 4))
    paid, discounts = rewards + 0.9 * next_values * (ended & ~terminated), 0.9 * ~ended

    def theirs(*columns):
        return rlax.vtrace_td_error_and_advantage(*columns, lam, rho_clip, rho_clip)

    with wide_types():
        expected = jax.jit(jax.vmap(theirs, 1, 1))(values, next_values, paid, discounts, np.exp(log_ratios))
        advantages, targets = losses.vtrace(*steps, log_ratios, 0.9, lam, rho_clip, 1.0)
    np.testing.assert_allclose([advantages, np.subtract(targets, values)], [expected.pg_advantage, expected.errors])


@pytest.mark.graphless
def test_vtrace_clips_its_traces_where_it_is_told_to(steps, rng):
    """rlax clips them at 1, so this is the paper's first equation."""
    (rewards, values, next_values, terminated, ended), ratios = steps, np.exp(rng.normal(size=(12, 4)))
    errors = np.minimum(ratios, 3) * (rewards + 0.9 * next_values * ~terminated - values)
    traces, expected = 0.9 * 0.7 * np.minimum(ratios, 1.5) * ~ended, values.copy()
    for t in range(12):
        expected[t] += sum(traces[t:k].prod(axis=0) * errors[k] for k in range(t, 12))
    with wide_types():
        np.testing.assert_allclose(losses.vtrace(*steps, np.log(ratios), 0.9, 0.7, 3.0, 1.5)[1], expected)
