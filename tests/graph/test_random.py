import copy

import numpy as np
import pytest
import scipy.stats

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib
from accel_opt.graph.library import module
from tests.reference import assert_same, library_function

pytestmark = pytest.mark.device
N = 20_000
P = np.array([0.1, 0.0, 0.6, 0.3])

only_aesara = pytest.mark.skipif(lib.__name__ != "aesara", reason="PyTensor has no such op")
stats = scipy.stats
WEIGHTED = stats.rv_discrete(values=(range(4), P))

# The stream's method, its parameters and the law. scripts/backend-tests has those that JAX draws for us.
LAWS = [
    ("normal", (2, 3), stats.norm(2, 3)),
    ("uniform", (-1, 3), stats.uniform(-1, 4)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("exponential", (2.0,), stats.expon(0, 2)),
    ("bernoulli", (0.3,), stats.bernoulli(0.3)),
    ("binomial", (1, 0.8), stats.bernoulli(0.8)),
    ("binomial", (10, 0.3), stats.binom(10, 0.3)),
    ("integers", (2, 7), stats.randint(2, 7)),
    ("categorical", (P,), WEIGHTED),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("halfnormal", (1, 2), stats.halfnorm(1, 2)),
    ("halfcauchy", (1, 2), stats.halfcauchy(1, 2)),
    ("pareto", (3, 2), stats.pareto(3, scale=2)),
    ("geometric", (0.25,), stats.geom(0.25)),
    ("triangular", (1, 2, 5), stats.triang(0.25, 1, 4)),
    ("weibull", (2,), stats.weibull_min(2)),
    ("truncexpon", (2, 1, 3), stats.truncexpon(2, 1, 3)),
    ("wald", (2, 5), stats.invgauss(0.4, scale=5)),
    ("vonmises", (0, 3), stats.vonmises(3)),
    ("poisson", (1e9,), stats.poisson(1e9)),
    ("hypergeometric", (700, 300, 40), stats.hypergeom(1000, 700, 40)),
    ("nbinom", (3, 0.4), stats.nbinom(3, 0.4)),
    ("gengamma", (3, 2, 5), stats.gengamma(1.5, 2, scale=5)),
]


def assert_follow(draws, law, name):
    points = law.ppf(np.linspace(0.02, 0.98, 25))
    # By the DKW inequality, a true sample strays this far with probability 2e-7.
    np.testing.assert_allclose((draws[:, None] <= points).mean(0), law.cdf(points), atol=0.02, err_msg=name)


def assert_all_follow(laws):
    stream = RandomStream(0)
    variables = [getattr(stream, name)(*parameters, size=N) for name, parameters, _ in laws]
    for variable, draws, (name, _, law) in zip(variables, ao.compile_function([], variables)(), laws, strict=True):
        assert (draws.shape, draws.dtype) == ((N,), variable.dtype), name
        assert_follow(draws, law, name)


@pytest.mark.graphless
def test_draws_follow_their_distribution():
    assert_all_follow(LAWS)


@only_aesara
def test_so_do_those_that_only_aesara_has():
    laws = [("rayleigh", (2,), stats.rayleigh(0, 2)), ("power", (3,), stats.powerlaw(3))]
    assert_all_follow([*laws, ("zipf", (2.5,), stats.zipf(2.5))])


def test_draws_of_vectors_and_from_lists():
    stream, singular = RandomStream(0), np.array([[1.0, 2.0], [2.0, 4.0]])
    counts, points, picked, distinct, order = ao.compile_function(
        [],
        [
            stream.multinomial(5, P, size=N),
            stream.multivariate_normal(np.array([0.0, 3.0]), singular, size=N),
            stream.choice(4, p=P, size=N),
            stream.choice(4, p=P, size=3, replace=False),
            stream.permutation(9),
        ],
    )()
    assert_follow(counts[:, 2], stats.binom(5, 0.6), "multinomial")
    assert_follow(points[:, 1], stats.norm(3, 2), "multivariate_normal")
    np.testing.assert_allclose(points[:, 1], 3 + 2 * points[:, 0], atol=1e-6)
    assert_follow(picked, WEIGHTED, "choice")
    assert (sorted(distinct), sorted(order)) == ([0, 2, 3], list(range(9)))


def test_parameters_that_do_not_fit_are_errors():
    scale = T.dvector("scale")
    draw = ao.compile_function([scale], RandomStream(0).normal(0, scale, size=(1,)))
    with pytest.raises(ValueError, match="'scale'.*too small"):
        draw([1, 2])
    with pytest.raises(ValueError, match="normal is outside its range"):
        draw([-1])


@only_aesara
def test_an_mrg_stream_gives_the_librarys_own_draws():
    def twice(compile_function):
        with lib.config.change_flags(cxx="", mode="FAST_COMPILE"):
            stream, p = module("sandbox.rng_mrg").MRG_RandomStream(7), np.tile(P, (3, 1))
            draws = [stream.uniform((5, 2), nstreams=3), stream.normal((3,), nstreams=6)]
            draws += [stream.multinomial(n=4, pvals=p, nstreams=2), stream.choice(2, p=p, replace=False, nstreams=2)]
        draw = compile_function([], draws)
        return [*draw(), *draw()]

    assert_same(twice(ao.compile_function), twice(library_function))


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
