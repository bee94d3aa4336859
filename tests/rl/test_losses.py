"""Losses against references that are written as loops, from the papers' formulas."""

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


def test_advantages(rng):
    rewards, values, next_values = rng.normal(size=(3, 12, 4))
    ended = rng.random((12, 4)) < 0.3
    terminated = ended & (rng.random((12, 4)) < 0.5)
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
