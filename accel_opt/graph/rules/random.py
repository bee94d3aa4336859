"""Random draws. Inside a compiled function a stream is a JAX key, as two 32-bit words."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import checks
from accel_opt.graph.checks import Checked
from accel_opt.graph.library import IS_AESARA, Node, module
from accel_opt.graph.lowering import Precision, Rule, is_known, lowers
from accel_opt.graph.rules.samplers import ALIASES, INVALID, SAMPLERS, Sampler, Shape

#: A node's inputs are the stream, the size, on Aesara a code for the dtype, and then these.
_FIRST_PARAMETER = 3 if IS_AESARA else 2


def _key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def unrelated_key(words: Any) -> Any:
    """A key that no chain of draws from ``words`` reaches: a draw only ever takes the first two of its children."""
    return jax.random.key_data(jax.random.split(_key(words), 3)[2])


def _rule(
    node: Node, sample: Callable[..., jax.Array], invalid: Callable[..., Any] | None = None, static: Sequence[int] = ()
) -> Rule:
    """``sample(key, size, *parameters)`` draws, where the size may be None. ``static`` counts among the parameters."""
    message = f"A parameter of the random variable {node.op.name} is outside its range."

    def draw(words: jax.Array, size: np.ndarray | None, *rest: Any) -> Checked:
        parameters, fault = rest[_FIRST_PARAMETER - 2 :], None
        given = None if size is None or (IS_AESARA and not size.size) else tuple(map(int, size))
        if invalid is not None:
            if not is_known(failed := invalid(*parameters).any()):
                fault = checks.fault_if(failed, ValueError, message)
            elif failed:
                raise ValueError(message)
        following, key = jax.random.split(_key(words))
        return Checked([jax.random.key_data(following), sample(key, given, *parameters)], fault)

    return Rule(draw, static=[1, *(_FIRST_PARAMETER + position for position in static)], folds=False)


def _batch(node: Node, size: Shape | None, parameters: Sequence[Any]) -> Shape:
    shapes = [p.shape[: p.ndim - core] for p, core in zip(parameters, node.op.ndims_params, strict=False)]
    batch = np.broadcast_shapes(size or (), *shapes)
    if size is not None and batch != size:
        raise ValueError(f"the size {size} is too small for parameters of shape {np.broadcast_shapes(*shapes)}")
    return batch


def _library_sampler(node: Node) -> Sampler:
    """What a user has registered with the library for a random variable of their own."""
    build = module("link.jax.dispatch.random").jax_sample_fn
    if not IS_AESARA:
        return build(node.op, node=node)
    sample = build(node.op)
    return lambda key, *rest: sample({"jax_state": key}, *rest)[1]


@lowers("RandomVariable")
def _draw(node: Node, precision: Precision) -> Rule:
    name = ALIASES.get(node.op.name, node.op.name)
    sampler = SAMPLERS.get(name) or _library_sampler(node)

    def sample(key: jax.Array, size: Shape | None, *parameters: Any) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(precision(node.outputs[1].type.dtype))
        return sampler(key, _batch(node, size, parameters), dtype, *parameters)

    return _rule(node, sample, INVALID.get(name))


def _for_each(node: Node, sample: Callable[..., jax.Array], known: Sequence[int]) -> Callable[..., jax.Array]:
    """Repeat ``sample(key, *parameters)`` over the batch. The ``known`` parameters decide a shape, one for all."""

    def mapped(key: jax.Array, size: Shape | None, *parameters: Any) -> jax.Array:
        batch, rows, fixed = _batch(node, size, parameters), {}, {}
        for n, (x, ndim) in enumerate(zip(parameters, node.op.ndims_params, strict=True)):
            core = x.shape[x.ndim - ndim :]
            if n not in known:
                rows[n] = jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)
            elif (x != (first := x[(0,) * (x.ndim - ndim)])).any():
                raise ValueError("the number to draw, or to draw from, must be the same over the batch")
            else:
                fixed[n] = first.tolist()
        keys = jax.random.split(key, math.prod(batch))
        draws = jax.vmap(lambda key, row: sample(key, *((fixed | row)[n] for n in range(len(parameters)))))(keys, rows)
        return draws.reshape(batch + draws.shape[1:])

    return mapped


@lowers("PermutationRV")
def _permutation(node: Node, _: Precision) -> Rule:
    if not IS_AESARA:
        known = [] if node.op.ndims_params[0] else [0]
        return _rule(node, _for_each(node, jax.random.permutation, known), static=known)
    if node.inputs[-1].ndim:
        return _rule(node, lambda key, _, x: jax.random.permutation(key, x))
    return _rule(node, lambda key, _, count: jax.random.permutation(key, int(count)), static=[0])


def _too_few(p: jax.Array, count: int) -> jax.Array:
    return (p < 0).any() | ((p > 0).sum(-1) < count).any()


@lowers("ChoiceWithoutReplacement")
def _choice_without_replacement(node: Node, _: Precision) -> Rule:
    def sample(key: jax.Array, items: jax.Array | int, *rest: Any) -> jax.Array:
        *p, shape = rest
        return jax.random.choice(key, items, shape, False, *p)

    def invalid(items: jax.Array, p: jax.Array, shape: np.ndarray) -> jax.Array:
        return _too_few(p, shape.prod(-1).max())

    cores = node.op.ndims_params
    known = [len(cores) - 1] if cores[0] else [0, len(cores) - 1]
    return _rule(node, _for_each(node, sample, known), invalid if len(cores) == 3 else None, known)


@lowers("ChoiceRV")
def _aesara_choice(node: Node, _: Precision) -> Rule:
    def sample(key: jax.Array, size: Shape | None, items: jax.Array, p: Any, replace: np.ndarray) -> jax.Array:
        return jax.random.choice(key, items, size or (), bool(replace), p)

    return _rule(node, sample, lambda items, p, replace: np.False_ if p is None else _too_few(p, 1), static=[2])
