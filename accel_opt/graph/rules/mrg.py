"""Aesara's ``MRG_RandomStream``, draw for draw. Its state is a shared variable with a row for each stream."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import Node
from accel_opt.graph.lowering import Precision, Rule, lowers

# The two moduli of L'Ecuyer and Touzin's MRG31k3p.
_M1, _M2 = 2**31 - 1, 2**31 - 21069


def _sum(modulus: int, *terms: jax.Array) -> jax.Array:
    total = terms[0]
    for term in terms[1:]:
        total = (total + term) % modulus
    return total


def _shifted(x: jax.Array, bits: int, modulus: int) -> jax.Array:
    """x·2^bits by the modulus, within 32 bits: what passes bit 31 comes back times 2³¹ − modulus."""
    return ((x << bits & 2**31 - 1) + (x >> 31 - bits) * (2**31 - modulus)) % modulus


def _advance(state: jax.Array) -> jax.Array:
    a, b, c, d, e, f = state.T
    first = _sum(_M1, _shifted(b, 22, _M1), _shifted(c, 7, _M1), c)
    second = _sum(_M2, _shifted(d, 15, _M2), _shifted(f, 15, _M2), f)
    return jnp.stack([first, a, b, second, d, e], axis=1)


@lowers("mrg_uniform")
def _uniform(node: Node, precision: Precision) -> Rule:
    dtype = precision(node.outputs[1].dtype)

    def draw(state: jax.Array, size: np.ndarray) -> list[jax.Array]:
        count, streams = math.prod(size.tolist()), len(state)
        used = min(count, streams)

        def step(rows: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
            new = _advance(rows)
            first, second = new[:, 0], new[:, 3]
            integers = first - second + jnp.where(first <= second, np.uint32(_M1), np.uint32(0))
            return jnp.where((start + jnp.arange(used) < count)[:, None], new, rows), integers

        rows, integers = jax.lax.scan(step, jnp.asarray(state[:used], np.uint32), jnp.arange(0, count, streams))
        unit = integers.ravel()[:count].astype(jnp.promote_types(dtype, np.float32)) * 2.0**-31
        # Rounding must give neither 0 nor 1, of which the library goes on to take logarithms.
        unit = jnp.clip(unit.astype(dtype), np.finfo(dtype).tiny, 1 - np.finfo(dtype).epsneg)
        return [jnp.asarray(state).at[:used].set(rows.astype(np.int32)), unit.reshape(size.tolist())]

    return Rule(draw, static=[1], folds=False)


def _outcomes(p: jax.Array, uniforms: jax.Array) -> jax.Array:
    totals = jnp.cumsum(p, axis=-1)
    return (totals <= uniforms[..., None] * totals[:, -1:]).sum(-1)


@lowers("MultinomialFromUniform")
def _multinomial(node: Node, _: Precision) -> Rule:
    def count(p: jax.Array, uniforms: jax.Array, n: np.ndarray) -> jax.Array:
        return jax.nn.one_hot(_outcomes(p, uniforms.reshape(int(n), len(p))), p.shape[1]).sum(0)

    return Rule(count, static=[2])


@lowers("ChoiceFromUniform")
def _choice(node: Node, _: Precision) -> Rule:
    def step(p: jax.Array, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = _outcomes(p, uniforms)
        return p if node.op.replace else p.at[jnp.arange(len(p)), chosen].set(0), chosen

    def choose(p: jax.Array, uniforms: jax.Array, n: np.ndarray) -> jax.Array:
        if n > p.shape[1] and not node.op.replace:
            raise ValueError(f"{n} cannot be drawn from {p.shape[1]} without replacement")
        return jax.lax.scan(step, jnp.asarray(p), uniforms.reshape(int(n), len(p)))[1].T

    return Rule(choose, static=[2])
