"""Random draws. Inside a compiled function a stream is a JAX key, as two 32-bit words."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import IS_AESARA, Node, module
from accel_opt.graph.lowering import LoweringError, Precision, Rule, lowers


def _key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def unrelated_key(words: Any) -> Any:
    """A key that no chain of draws from ``words`` reaches: a draw only ever takes the first two of its children."""
    return jax.random.key_data(jax.random.split(_key(words), 3)[2])


def _bernoulli(key: Any, shape: Any, dtype: Any, p: Any) -> Any:
    return jax.random.uniform(key, shape, jnp.promote_types(p.dtype, np.float32)) < p


def _binomial(key: Any, shape: Any, dtype: Any, n: Any, p: Any) -> Any:
    single = _bernoulli(key, shape, dtype, p)
    if isinstance(n, np.ndarray) and (n == 1).all():  # A dropout mask: spare it the rejection loop.
        return single
    # A replayed draw must not depend on whether n is known while tracing.
    return jnp.where(n == 1, single, jax.random.binomial(key, n.astype(float), p.astype(float), shape, float))


def _multinomial(key: Any, shape: Any, dtype: Any, n: Any, p: Any) -> Any:
    return jax.random.multinomial(key, jnp.broadcast_to(n, shape), jnp.broadcast_to(p, (*shape, p.shape[-1])))


def _integers(key: Any, shape: Any, dtype: Any, low: Any, high: Any) -> Any:
    return jax.random.randint(key, shape, low.astype(dtype), high.astype(dtype), dtype)


def _normal(key: Any, shape: Any, dtype: Any, mean: Any, std: Any) -> Any:
    return mean.astype(dtype) + std.astype(dtype) * jax.random.normal(key, shape, dtype)


_SAMPLERS: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "binomial": _binomial,
    "categorical": lambda key, shape, dtype, p: jax.random.categorical(key, jnp.log(p), shape=shape),
    "integers": _integers,
    "randint": _integers,
    "multinomial": _multinomial,
    "normal": _normal,
    "standard_normal": _normal,
    "uniform": lambda key, shape, dtype, low, high: jax.random.uniform(key, shape, dtype, low, high),
}


def _library_sampler(node: Node) -> Callable[..., Any]:
    build = module("link.jax.dispatch.random").jax_sample_fn
    if not IS_AESARA:
        return build(node.op, node=node)
    sample = build(node.op)
    return lambda key, *rest: sample({"jax_state": key}, *rest)[1]


@lowers("RandomVariable")
def _draw(node: Node, precision: Precision) -> Rule:
    op = node.op
    sampler = _SAMPLERS.get(op.name) or _library_sampler(node)
    dtype = precision(node.outputs[1].type.dtype)

    def draw(words: Any, size: Any, *parameters: Any) -> list[Any]:
        if IS_AESARA:  # It passes a dtype code first, and an empty size for none.
            size, parameters = size if size.size else None, parameters[1:]
        if size is None:
            size = np.broadcast_shapes(
                *(p.shape[: p.ndim - core] for p, core in zip(parameters, op.ndims_params, strict=False))
            )
        following, key = jax.random.split(_key(words))
        return [jax.random.key_data(following), sampler(key, tuple(map(int, size)), dtype, *parameters)]

    return Rule(draw, static=[1], folds=False)


@lowers("mrg_uniform")
def _mrg(node: Node, _: Precision) -> Rule:
    raise LoweringError("MRG_RandomStream has no lowering to XLA. Use accel_opt.graph.RandomStream in its place.")
