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
from accel_opt.graph.walk import inner_graph, nodes_in_order

_serial_numbers = itertools.count()
# JAX copies a callback's operand of 100 KiB or more on its thread pool. On a rank with one core the callback may
# itself hold the pool's only thread, and would wait for that copy for ever.
_PIECE = 100_000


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

    def call(*pieces: Any) -> None:
        op.function(np.concatenate(pieces).view(op.dtype).reshape(op.shape))

    io_callback(call, None, *jnp.split(raw.ravel(), list(range(_PIECE, raw.size, _PIECE))), ordered=True)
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


def _first_effect(node: Node) -> int | None:
    """The number of the node's effect, or of the oldest one in the graph that it holds, as a scan does."""
    if isinstance(node.op, _Effect):
        return node.op.number
    inner = nodes_in_order(inner_graph(node.op)[1]) if hasattr(node.op, "fgraph") else []
    return min((number for number in map(_first_effect, inner) if number is not None), default=None)


class _KeepEffects(module("graph.rewriting.basic").GraphRewriter):  # type: ignore[misc]
    """Makes the first output depend on every effect, oldest first, before a rewrite can find ``0 * x`` to be 0."""

    def apply(self, graph: Any) -> None:
        numbers = {node: n for node in nodes_in_order(graph.outputs) if (n := _first_effect(node)) is not None}
        if numbers:
            anchored = _After()(
                *(node.outputs[0] for node in sorted(numbers, key=numbers.__getitem__)), graph.outputs[0]
            )
            graph.change_node_input(*(("output", 0) if IS_AESARA else graph.get_output_client(0)), anchored)


module("compile.mode").optdb.register("accel_opt_keep_effects", _KeepEffects(), "fast_run", position=-100)
rewrite._rewriter.cache_clear()  # A sequence of rewrites that was put together earlier lacks this one.
