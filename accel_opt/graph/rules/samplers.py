"""The libraries' distributions, by their names and with their parameters.

A sampler takes a key, the shape of the batch, a dtype and the parameters, which broadcast to that shape.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

Shape: TypeAlias = tuple[int, ...]
Sampler: TypeAlias = Callable[..., Array]

# Above this mean the rejection test of JAX's Poisson sampler, which is in float32, has too few digits.
_LARGE_MEAN = 1e4


def _real(formula: Callable[..., Array]) -> Sampler:
    """From ``formula(draw, *parameters)``, in which ``draw(random.gamma, a)`` gives a new array of such draws."""

    def sample(key: Array, shape: Shape, dtype: np.dtype, *parameters: Array) -> Array:
        real = dtype if dtype.kind == "f" and dtype.itemsize >= 4 else jax.dtypes.canonicalize_dtype(float)
        # JAX's samplers take a key's children from the first on, so further draws take them from the last.
        keys = itertools.chain([key], (random.fold_in(key, np.uint32(2**32 - n)) for n in itertools.count(1)))

        def draw(function: Sampler, *arguments: Array) -> Array:
            return function(next(keys), *arguments, shape=shape, dtype=real)

        return formula(draw, *(jnp.asarray(parameter, real) for parameter in parameters))

    return sample


def _location_scale(standard: Sampler) -> Sampler:
    return _real(lambda draw, location, scale: location + scale * draw(standard))


def _until_accepted(key: Array, shape: Shape, dtype: np.dtype, propose: Callable[..., tuple[Array, Array]]) -> Array:
    """``propose(u, v)`` makes a value of two uniform draws, and says whether it is rejected."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (key, own), (_, values, missing) = random.split(carry[0]), carry
        proposed, rejected = propose(*random.uniform(own, (2, *shape), dtype))
        return key, jnp.where(missing, proposed, values), missing & rejected

    start = (key, jnp.zeros(shape, dtype), jnp.ones(shape, bool))
    return jax.lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


def _von_mises(key: Array, kappa: Array, shape: Shape, dtype: np.dtype) -> Array:
    """The angle's distance from the mean, by Best and Fisher's wrapped Cauchy envelope, without cancellation."""
    root = jnp.sqrt(1 + 4 * kappa**2)
    excess = (1 + 1 / (root + 2 * kappa)) / 2  # κ(r − 1), for their r

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        angle = 2 * jnp.arctan(jnp.sqrt(excess / (excess + 2 * kappa)) * jnp.tan(np.pi * (u - 0.5)))
        c = excess + 2 * kappa * jnp.sin(angle / 2) ** 2
        return angle, jnp.log(c / v) + 1 < c

    return _until_accepted(key, shape, dtype, propose)


def _zipf(key: Array, a: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Devroye's rejection from the floor of a Pareto draw. As in numpy, what no integer holds is drawn again."""
    most = float(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max)

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        x = jnp.floor((1 - u) ** (-1 / (a - 1)))
        rejected = (x >= most) | (v * x * jnp.expm1((1 - a) * jnp.log1p(1 / x)) < jnp.expm1((1 - a) * np.log(2)))
        return x, rejected & (a > 1)

    return _until_accepted(key, shape, dtype, propose)


def _hypergeometric(key: Array, good: Array, bad: Array, n: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Deal the items into two heaps at random. Take the first whole and go on with the second, or go on within it."""

    def deal(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        (key, own), (_, heap, wanted, taken) = random.split(carry[0]), carry
        first = random.binomial(own, heap, 0.5, dtype=dtype)
        whole = first.sum(0) <= wanted
        return key, jnp.where(whole, heap - first, first), wanted - whole * first.sum(0), taken + whole * first[0]

    good, bad, n = (jnp.broadcast_to(x, shape) for x in (good, bad, n))
    start = (key, jnp.stack([good, bad]), n, jnp.zeros(shape, dtype))
    return jax.lax.while_loop(lambda c: ((c[2] > 0) & (c[2] <= c[1].sum(0))).any(), deal, start)[3]


def _poisson(key: Array, mean: Array, shape: Shape, dtype: np.dtype) -> Array:
    """A large mean gets the normal law with its skew corrected, which is then within 1e-5 of Poisson's."""
    key, other = random.split(key)
    z = random.normal(other, shape, dtype)
    large = jnp.round(mean + jnp.sqrt(mean) * z + (z**2 - 1) / 6)
    return jnp.where(mean > _LARGE_MEAN, large, random.poisson(key, jnp.minimum(mean, _LARGE_MEAN), shape))


def _triangular(draw: Sampler, left: Array, mode: Array, right: Array) -> Array:
    u, width = draw(random.uniform), right - left
    rising, falling = left + jnp.sqrt(u * width * (mode - left)), right - jnp.sqrt((1 - u) * width * (right - mode))
    return jnp.where(u * width < mode - left, rising, falling)


def _wald(draw: Sampler, mean: Array, scale: Array) -> Array:
    """Michael, Schucany and Haas's two roots, of which the smaller is taken as a quotient to keep its digits."""
    y = mean * draw(random.normal) ** 2 / (2 * scale)
    ratio = 1 + y + jnp.sqrt(y * (2 + y))
    return mean * jnp.where(draw(random.uniform) * (1 + ratio) <= ratio, 1 / ratio, ratio)


def _bernoulli(key: Array, shape: Shape, dtype: np.dtype, p: Array) -> Array:
    return random.uniform(key, shape, jnp.promote_types(p.dtype, np.float32)) < p


def _binomial(key: Array, shape: Shape, dtype: np.dtype, n: Any, p: Array) -> Array:
    single = _bernoulli(key, shape, dtype, p)
    if isinstance(n, np.ndarray) and (n == 1).all():  # A dropout mask: spare it the rejection loop.
        return single
    # A replayed draw must not depend on whether n is known while tracing.
    return jnp.where(n == 1, single, random.binomial(key, n.astype(float), p.astype(float), shape, float))


def _multinomial(key: Array, shape: Shape, dtype: np.dtype, n: Array, p: Array) -> Array:
    """As in numpy, the last outcome has whatever probability the others leave."""
    p = jnp.asarray(p, float)
    p = p.at[..., -1].set(jnp.maximum(1 - p[..., :-1].sum(-1), 0))
    return random.multinomial(key, jnp.broadcast_to(n, shape), jnp.broadcast_to(p, (*shape, p.shape[-1])))


def _multivariate_normal(key: Array, shape: Shape, dtype: np.dtype, mean: Array, covariance: Array) -> Array:
    """The covariance may be singular. Its symmetric root is the same whichever eigenvectors come out."""
    values, vectors = jnp.linalg.eigh(covariance.astype(dtype))
    root = (vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :]) @ vectors.mT
    root = jnp.where(values[..., :1, None] < -1e-4 * values[..., -1:, None], np.nan, root)
    return mean + jnp.einsum("...ij,...j->...i", root, random.normal(key, (*shape, mean.shape[-1]), dtype))


def _integers(key: Array, shape: Shape, dtype: np.dtype, low: Array, high: Array) -> Array:
    return random.randint(key, shape, low, high, dtype)


SAMPLERS: dict[str, Sampler] = {
    "bernoulli": _bernoulli,
    "beta": _real(lambda draw, a, b: draw(random.beta, a, b)),
    "beta_binomial": _real(lambda draw, n, a, b: draw(random.binomial, n, draw(random.beta, a, b))),
    "binomial": _binomial,
    "categorical": lambda key, shape, dtype, p: random.categorical(key, jnp.log(p), shape=shape),
    "cauchy": _location_scale(random.cauchy),
    "chisquare": _real(lambda draw, df: draw(random.chisquare, df)),
    "dirichlet": _real(lambda draw, alphas: draw(random.dirichlet, alphas)),
    "exponential": _real(lambda draw, scale: scale * draw(random.exponential)),
    "f": _real(lambda draw, a, b: draw(random.f, a, b)),
    "gamma": _real(lambda draw, a, scale: scale * draw(random.gamma, a)),
    "gengamma": _real(lambda draw, a, p, scale: scale * jnp.exp(draw(random.loggamma, a / p) / p)),
    "geometric": _real(lambda draw, p: 1 + jnp.floor(draw(random.exponential) / -jnp.log1p(-p))),
    "gumbel": _location_scale(random.gumbel),
    "halfcauchy": _real(lambda draw, location, scale: location + scale * abs(draw(random.cauchy))),
    "halfnormal": _real(lambda draw, location, scale: location + scale * abs(draw(random.normal))),
    "hypergeometric": _real(lambda draw, *counts: draw(_hypergeometric, *counts)),
    "integers": _integers,
    "invgamma": _real(lambda draw, a, scale: scale / draw(random.gamma, a)),
    "laplace": _location_scale(random.laplace),
    "logistic": _location_scale(random.logistic),
    "lognormal": _real(lambda draw, mean, std: jnp.exp(mean + std * draw(random.normal))),
    "multinomial": _multinomial,
    "multivariate_normal": _multivariate_normal,
    "negative_binomial": _real(lambda draw, n, p: draw(_poisson, draw(random.gamma, n) * (1 - p) / p)),
    "normal": _location_scale(random.normal),
    "pareto": _real(lambda draw, b, scale: scale * draw(random.pareto, b)),
    "poisson": _real(lambda draw, mean: draw(_poisson, mean)),
    "power": _real(lambda draw, a: draw(random.uniform) ** (1 / a)),
    "rayleigh": _real(lambda draw, scale: scale * jnp.sqrt(2 * draw(random.exponential))),
    "t": _real(lambda draw, df, location, scale: location + scale * draw(random.t, df)),
    "triangular": _real(_triangular),
    "truncexpon": _real(lambda draw, b, start, scale: start - scale * jnp.log1p(draw(random.uniform) * jnp.expm1(-b))),
    "uniform": lambda key, shape, dtype, low, high: random.uniform(key, shape, dtype, low, high),
    "vonmises": _real(lambda draw, mean, kappa: (mean + draw(_von_mises, kappa) + np.pi) % (2 * np.pi) - np.pi),
    "wald": _real(_wald),
    "weibull": _real(lambda draw, a: draw(random.exponential) ** (1 / a)),
    "zipf": _real(lambda draw, a: draw(_zipf, a)),
}
#: Other names for them.
ALIASES = {"nbinom": "negative_binomial", "randint": "integers", "standard_normal": "normal"}

#: Where the parameters are such that the library raises an error. NaN passes through, as it does there.
INVALID: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ["cauchy", "gumbel", "halfcauchy", "halfnormal", "laplace", "logistic", "lognormal", "normal", "vonmises"],
        lambda location, scale: scale < 0,
    ),
    **dict.fromkeys(["exponential", "poisson", "rayleigh", "weibull"], lambda a: a < 0),
    **dict.fromkeys(["categorical", "dirichlet"], lambda a: a < 0),
    **dict.fromkeys(["chisquare", "power"], lambda a: a <= 0),
    **dict.fromkeys(["beta", "f", "wald"], lambda a, b: (a <= 0) | (b <= 0)),
    **dict.fromkeys(["gamma", "invgamma", "pareto"], lambda a, scale: (a < 0) | (scale < 0)),
    **dict.fromkeys(["t", "truncexpon"], lambda a, location, scale: (a <= 0) | (scale < 0)),
    "bernoulli": lambda p: (p < 0) | (p > 1),
    "beta_binomial": lambda n, a, b: (n < 0) | (a <= 0) | (b <= 0),
    "binomial": lambda n, p: (n < 0) | (p < 0) | (p > 1),
    "gengamma": lambda a, p, scale: (a * p <= 0) | (scale < 0),
    "geometric": lambda p: (p <= 0) | (p > 1),
    "hypergeometric": lambda good, bad, n: (good < 0) | (bad < 0) | (n < 0) | (n - good > bad),
    "integers": lambda low, high: low >= high,
    "multinomial": lambda n, p: (n < 0).any() | (p < 0).any() | (p[..., :-1].sum(-1) > 1 + 1e-5).any(),
    "negative_binomial": lambda n, p: (n <= 0) | (p <= 0) | (p > 1),
    "triangular": lambda left, mode, right: (left > mode) | (mode > right) | (left == right),
    "uniform": lambda low, high: low > high,
    "zipf": lambda a: a <= 1,
}
