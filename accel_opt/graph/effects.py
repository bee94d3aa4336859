"""Ops that hand an array to Python, or take one from it, in the middle of a compiled function.

Each runs once per call of a function whose outputs or updates depend on it, in the order in which the ops
were made. No rewrite folds, merges or drops one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from accel_opt.graph import rewrite
from accel_opt.graph.library import IS_AESARA, Apply, Node, Op, T, Variable, module
from accel_opt.graph.lowering import register_lowering
from accel_opt.graph.walk import nodes_in_order

_serial_numbers = itertools.count()


class _Effect(Op):
    """No two are equal, so none is merged with another."""

    def __init__(self, function: Callable[..., Any], dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.function, self.dtype, self.shape, self.number = function, dtype, shape, next(_serial_numbers)

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        raise NotImplementedError("A channel's ops keep their order only under accel_opt.compile_function. Use that.")


class Emit(_Effect):
    """Calls ``function(array)``, and passes its input on. ``check(dtype, shape)`` sees the array's outline first."""

    def __init__(self, function: Callable[..., Any], dtype: np.dtype, shape: tuple[int, ...], check: Any) -> None:
        super().__init__(function, dtype, shape)
        self.check = check

    def make_node(self, x: Variable) -> Node:
        self.check(x.dtype, x.type.shape)
        return Apply(self, [x], [x.type()])

    def grad(self, inputs: Sequence[Variable], output_gradients: Sequence[Variable]) -> list[Variable]:
        return list(output_gradients)


class Fetch(_Effect):
    """The array that ``function()`` returns."""

    def make_node(self) -> Node:
        return Apply(self, [], [T.TensorType(self.dtype.name, shape=self.shape)()])


class _After(Op):
    """Its last input, once the others have been computed, from left to right."""

    def make_node(self, *inputs: Variable) -> Node:
        return Apply(self, list(inputs), [inputs[-1].type()])

    def do_constant_folding(self, fgraph: Any, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[-1]


# Arrays cross as bytes: a callback may run on a thread where JAX would narrow 64-bit values.


@register_lowering(Emit)
def _emit(op: Emit, x: Any) -> Any:
    op.check(op.dtype, x.shape)
    flat = jnp.asarray(x, op.dtype).ravel()
    if op.dtype.kind == "c":
        flat = jnp.stack([flat.real, flat.imag], axis=1)
    raw = flat.astype(np.uint8) if op.dtype.kind == "b" else jax.lax.bitcast_convert_type(flat, np.uint8)

    def call(raw: Any) -> None:
        op.function(np.array(raw).view(op.dtype).reshape(op.shape))

    io_callback(call, None, raw.ravel(), ordered=True)
    return x


@register_lowering(Fetch)
def _fetch(op: Fetch) -> Any:
    outline = jax.ShapeDtypeStruct((math.prod(op.shape) * op.dtype.itemsize,), np.uint8)
    raw = io_callback(lambda: op.function().reshape(-1).view(np.uint8), outline, ordered=True)
    if op.dtype.kind != "c":
        return raw.view(op.dtype).reshape(op.shape)
    parts = raw.view(np.finfo(op.dtype).dtype)
    return jax.lax.complex(parts[::2], parts[1::2]).reshape(op.shape)


@register_lowering(_After)
def _after(op: _After, *values: Any) -> Any:
    return values[-1]


def _holds_effect(node: Node) -> bool:
    inner = getattr(node.op, "fgraph", None)
    return isinstance(node.op, _Effect) or (
        inner is not None and any(map(_holds_effect, nodes_in_order(inner.outputs)))
    )


class _KeepEffects(module("graph.rewriting.basic").GraphRewriter):  # type: ignore[misc]
    """Makes the first output depend on every effect, oldest first, before a rewrite can find ``0 * x`` to be 0."""

    def apply(self, graph: Any) -> None:
        effects = sorted(filter(_holds_effect, nodes_in_order(graph.outputs)), key=_age)
        if effects:
            anchored = _After()(*(node.outputs[0] for node in effects), graph.outputs[0])
            graph.change_node_input(*(("output", 0) if IS_AESARA else graph.get_output_client(0)), anchored)


def _age(node: Node) -> int:
    if isinstance(node.op, _Effect):
        return node.op.number
    return min(map(_age, filter(_holds_effect, nodes_in_order(node.op.fgraph.outputs))))


module("compile.mode").optdb.register("accel_opt_keep_effects", _KeepEffects(), "fast_run", position=-100)
rewrite._rewriter.cache_clear()
