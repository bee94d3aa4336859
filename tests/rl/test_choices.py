"""Masks and factors in the graphs and in exploring, against enumerating all joint actions in numpy."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from accel_opt.graph import lib
from accel_opt.rl import choices, exploration
from accel_opt.rl.envs.interface import Part, Spaces
from tests.reference import evaluate

ROWS = 6


def spaces_of(factors, masked):
    size = sum(factors)
    parts = (Part("x", (2,)), Part("action_mask", (size,), is_mask=masked))
    return Spaces(
        observation_shape=(2 + size,),
        observation_dtype="float32",
        observation_scales=((2 + size, 1.0),),
        discrete=True,
        action_size=size,
        parts=parts,
        factors=factors if len(factors) > 1 else (),
    )


@pytest.fixture(params=[((5,), True), ((2, 2, 2), False), ((3, 2, 2, 4), True)], ids=str)
def case(request, rng):
    """The spaces; observations; every joint action; its columns among the scores; and whether each row allows it."""
    factors, masked = request.param
    starts, joint = np.cumsum([0, *factors[:-1]]), np.array(list(itertools.product(*map(range, factors))))
    mask = rng.random((ROWS, sum(factors))) < 0.5
    mask[np.arange(ROWS)[:, None], starts + rng.integers(factors, size=(ROWS, len(factors)))] = True
    allowed = mask[:, joint + starts].all(axis=2) | (not masked)
    observations = np.hstack([rng.normal(size=(ROWS, 2)), mask]).astype(np.float32)
    spaces = spaces_of(factors, masked)
    return spaces, observations, joint.reshape(-1, *spaces.action_shape), joint + starts, allowed


def test_a_policy_is_the_product_of_its_factors_over_what_is_allowed(case, rng):
    spaces, observations, joint, columns, allowed = case
    logits, noise = rng.normal(size=(2, ROWS, spaces.action_size))
    odds = np.where(allowed, logits[:, columns].sum(axis=2), -np.inf)
    taken = np.argmax(odds + noise[:, columns].sum(axis=2), axis=1)

    def build(logits, noise, observations):
        policy = choices.distribution(spaces, logits, observations)
        actions = policy.sample(noise)
        return actions, policy.log_prob(actions), policy.entropy(), lib.grad(policy.entropy().sum(), logits)

    actions, log_probs, entropies, gradient = evaluate(build, logits, noise, observations)
    np.testing.assert_array_equal(actions, joint[taken])
    np.testing.assert_allclose(np.exp(log_probs), softmax(odds, axis=1)[np.arange(ROWS), taken])
    np.testing.assert_allclose(entropies, entropy(softmax(odds, axis=1), axis=1), atol=1e-12)
    assert np.isfinite(gradient).all() and gradient.any()
    assert spaces.mask is None or not gradient[observations[:, 2:] == 0].any()


def test_the_best_action_has_the_highest_value_of_those_allowed(case, rng):
    spaces, observations, joint, columns, allowed = case
    atoms, chances = np.array([-1.0, 0, 2]), softmax(rng.normal(size=(ROWS, spaces.action_size, 3)), axis=2)
    mixed = chances[:, columns].mean(axis=2)
    expected = np.argmax(np.where(allowed, mixed @ atoms, -np.inf), axis=1)

    def build(values, log_probs, observations):
        best = choices.best(spaces, values, observations)
        return best, choices.value_of(spaces, values, best), choices.log_probs_of(spaces, log_probs, best)

    best, values, log_probs = evaluate(build, chances @ atoms, np.log(chances), observations)
    np.testing.assert_array_equal(best, joint[expected])
    np.testing.assert_allclose(np.exp(log_probs), mixed[np.arange(ROWS), expected])
    np.testing.assert_allclose(values, np.exp(log_probs) @ atoms)


@pytest.mark.graphless
def test_exploring_takes_each_allowed_action_alike(case, rng):
    spaces, observations, joint, _, allowed = case
    count, greedy = 40_000, np.full((40_000, *spaces.action_shape), 9, np.int32)
    bits = rng.integers(2**32, size=(count, 1 + exploration.width(spaces)), dtype=np.uint32)
    explore = jax.jit(lambda seen: exploration.actions(spaces, greedy, exploration.draws(spaces, bits, 0.75), seen))
    for row, may in zip(observations, allowed, strict=True):
        actions = np.array(explore(np.tile(row, (count, 1)))).reshape(count, 1, -1)
        shares = (actions == joint.reshape(len(joint), -1)).all(axis=2).mean(axis=0)
        np.testing.assert_allclose(shares, 0.75 * may / may.sum(), atol=0.01)
        assert not shares[~may].any() and (actions == 9).all(axis=2).mean() == pytest.approx(1 - shares.sum())
