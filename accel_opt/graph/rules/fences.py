"""Fences, and chains of them.

XLA on CPU sees through ``jax.checkpoint``: it merges a recomputation back into the forward pass, and keeps every
value after all. It moves nothing into or out of a conditional, so a fence is one whose condition always holds.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.checks import Checked
from accel_opt.graph.fence import Chain, Fence
from accel_opt.graph.library import Node
from accel_opt.graph.lowering import Lowered, Precision, Rule, held_rule, is_known, lowers

_rules: "weakref.WeakKeyDictionary[Fence, dict[Precision, Rule]]" = weakref.WeakKeyDictionary()


@lowers(Chain)
def _chain(node: Node, precision: Precision) -> Rule:
    precision = dataclasses.replace(precision, bfloat16_products=False)
    return _exactly(held_rule(Lowered(node.op.graph.inputs, node.op.graph.outputs, precision), precision))


@lowers(Fence)
def _fence(node: Node, precision: Precision) -> Rule:
    rules = _rules.setdefault(node.op, {})
    if node.op.exact:
        precision = dataclasses.replace(precision, bfloat16_products=False)
    if precision not in rules:
        body = Lowered(node.op.graph.inputs, node.op.graph.outputs, precision)
        rules[precision] = dataclasses.replace(held_rule(body, precision), function=_as_conditional(body))
    return _exactly(rules[precision]) if node.op.exact else rules[precision]


def _exactly(rule: Rule) -> Rule:
    """A GPU would multiply float32 as TF32, and the error of each rebuilt input would go into all before it."""

    def function(*given: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return rule.function(*given)

    return dataclasses.replace(rule, function=function)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Known:
    """Carries a value that follows from shapes and constants through ``jax.jit``, so that it stays known."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Known":
        return cls((value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value), value)


def _as_conditional(body: Lowered) -> Callable[..., Checked]:
    @jax.jit  # So that like blocks are traced once between them.
    def run(*operands: Any) -> Checked:
        return body(*(operand.value if isinstance(operand, _Known) else operand for operand in operands))

    def fence(*given: Any) -> Checked:
        witness = next((value for value in given if not is_known(value) and value.size), None)
        if witness is None:
            return body(*given)
        operands = [_Known.of(value) if is_known(value) else value for value in given]
        outlines = run.eval_shape(*operands)
        return jax.lax.cond(_always(witness), lambda: run(*operands), lambda: jax.tree.map(_filler, outlines))

    return fence


def _always(array: Any) -> Any:
    """True, in a way that XLA cannot know until the program runs."""
    element = jnp.real(array[(0,) * array.ndim]).astype(np.float32)
    return (element == element) | (element != element)


def _filler(outline: Any) -> Any:
    """A result for the branch that is never taken.

    On a GPU, XLA turns a conditional into a select if both branches hold only cheap ops. A barrier is not one.
    """
    return jnp.broadcast_to(jax.lax.optimization_barrier(jnp.zeros((), outline.dtype)), outline.shape)
