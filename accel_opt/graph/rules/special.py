"""Special functions. Those that JAX lacks, or has for only a part of their domain, are computed on the host."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from accel_opt.graph import callbacks
from accel_opt.graph.library import Node, Op, T
from accel_opt.graph.lowering import Lowered, Precision, fold
from accel_opt.graph.walk import inner_graph


def _polygamma(n: jax.Array | int, x: jax.Array) -> jax.Array:
    """JAX has NaN at the poles and at infinity, where SciPy has the limits."""
    values = special.polygamma(jnp.asarray(n, np.int32), x)
    pole = (x == 0) | ((n > 0) & (x < 0) & (x == jnp.floor(x)))
    return jnp.where(pole, jnp.where(n % 2, np.inf, -np.inf), jnp.where((n > 0) & (x == np.inf), 0, values))


def _logarithm(base: int, x: jax.Array) -> jax.Array:
    """JAX's quotient of two logarithms falls just short at a power of the base, and ``floor`` would be off by 1."""
    values = jnp.log(x) / math.log(base)
    nearest = jnp.round(values.real)
    return jnp.where(jnp.power(float(base), nearest) == x, nearest, values)


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "Log2": functools.partial(_logarithm, 2),
    "Log10": functools.partial(_logarithm, 10),
    "Gamma": special.gamma,
    "GammaLn": special.gammaln,
    "Psi": lambda x: jnp.where(x == 0, -np.inf, special.digamma(x)),
    "TriGamma": functools.partial(_polygamma, 1),
    "PolyGamma": _polygamma,
    "GammaInc": lambda k, x: jnp.where((k == 0) & (x > 0), 1, special.gammainc(k, x)),
    "Erfcinv": lambda x: special.ndtri(x / 2) * -(0.5**0.5),
    "XlogX": lambda x: special.xlogy(x, x),
    "XlogY0": special.xlogy,
}
PARTIAL_IN_JAX = ("Hyp2F1",)


def on_host(op: Op, node: Node, dtype: np.dtype) -> Callable[..., jax.Array]:
    """The library's own Python for a scalar op, which for its special functions is SciPy's."""
    over_vectors = T.elemwise.Elemwise(op).make_node(*(T.vector(dtype=v.type.dtype) for v in node.inputs))
    callback = functools.partial(jax.pure_callback, vmap_method="sequential")

    def compute(*given: jax.Array) -> jax.Array:
        operands = jnp.broadcast_arrays(*given)
        dtypes = [x.dtype for x in operands]

        def call(*pieces: list[jax.Array]) -> np.ndarray:
            return fold(over_vectors, list(map(callbacks.from_pieces, pieces, dtypes)))[0]

        result = jax.dtypes.canonicalize_dtype(dtype)
        return callbacks.fetched(callback, call, result, operands[0].shape, *map(callbacks.to_pieces, operands))

    return compute


def scalar_loop(op: Op, precision: Precision) -> Callable[..., list[jax.Array]]:
    """PyTensor sums series with it, as for the gradient of ``gammainc``. Each element stops by itself."""
    body = Lowered(*inner_graph(op), Precision(demote=precision.demote))
    size = len(body.outputs) - op.is_while

    def loop(*given: jax.Array) -> list[jax.Array]:
        n_steps, *operands = jnp.broadcast_arrays(*given)
        Carry = tuple[jax.Array, list[jax.Array], jax.Array]

        def running(carry: Carry) -> jax.Array:
            return (carry[0] < n_steps) & ~carry[2]

        def step(carry: Carry) -> Carry:
            t, state, done = carry
            results, live = body(*state, *operands[size:]).results, running(carry)
            state = [jnp.where(live, new, old).astype(old.dtype) for new, old in zip(results, state, strict=False)]
            return t + 1, state, done | (live & results[-1]) if op.is_while else done

        start = (jnp.int32(0), operands[:size], jnp.zeros(n_steps.shape, bool))
        _, state, done = jax.lax.while_loop(lambda carry: running(carry).any(), step, start)
        return [*state, done] if op.is_while else state

    return loop
