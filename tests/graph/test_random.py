import copy

import numpy as np
import pytest
import scipy.stats

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib

pytestmark = pytest.mark.device
N = 20_000
P = np.array([0.1, 0.0, 0.6, 0.3])

DISTRIBUTIONS = {
    "normal": (lambda s: s.normal(2, 3, size=N), scipy.stats.norm(2, 3)),
    "uniform": (lambda s: s.uniform(-1, 3, size=N), scipy.stats.uniform(-1, 4)),
    "gumbel": (lambda s: s.gumbel(1, 2, size=N), scipy.stats.gumbel_r(1, 2)),
    "exponential": (lambda s: s.exponential(2.0, size=N), scipy.stats.expon(0, 2)),
    "bernoulli": (lambda s: s.bernoulli(0.3, size=N), scipy.stats.bernoulli(0.3)),
    "dropout mask": (lambda s: s.binomial(1, 0.8, size=N), scipy.stats.bernoulli(0.8)),
    "binomial": (lambda s: s.binomial(10, 0.3, size=N), scipy.stats.binom(10, 0.3)),
    "multinomial": (lambda s: s.multinomial(5, P, size=N)[:, 2], scipy.stats.binom(5, 0.6)),
    "integers": (lambda s: s.integers(2, 7, size=N), scipy.stats.randint(2, 7)),
    "categorical": (lambda s: s.categorical(T.alloc(P, N, 4)), scipy.stats.rv_discrete(values=(range(4), P))),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_their_distribution(name):
    build, law = DISTRIBUTIONS[name]
    variable = build(RandomStream(0))
    draws = ao.compile_function([], variable)()
    assert (draws.shape, draws.dtype) == ((N,), variable.dtype)
    points = law.ppf(np.linspace(0.02, 0.98, 25))
    # By the DKW inequality, a true sample strays this far with probability 2e-7.
    np.testing.assert_allclose((draws[:, None] <= points).mean(0), law.cdf(points), atol=0.02)


def test_reseeding_and_restoring_take_effect_after_compiling():
    stream, x = RandomStream(1), T.dvector()
    noise = stream.normal(size=x.shape)
    draw = ao.compile_function([x], x + noise)
    zeros = np.zeros(3)
    stream.seed(5)
    first = draw(zeros)
    generator = noise.owner.inputs[0]
    saved = copy.deepcopy(generator.get_value())
    second = draw(zeros)
    assert not np.array_equal(first, second)
    generator.set_value(saved)
    np.testing.assert_array_equal(draw(zeros), second)
    stream.seed(5)
    np.testing.assert_array_equal(draw(zeros), first)


def test_draws_inside_a_scan_differ_by_step_and_by_call():
    stream = RandomStream(0)
    draws, updates = lib.scan(lambda: stream.uniform(size=(2,)), n_steps=3)
    draw = ao.compile_function([], draws, updates=updates)
    assert len(np.unique([draw(), draw()])) == 12
