"""Loops, branches, assertions and ops that hold a graph of their own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from accel_opt.graph.library import Node, op_name
from accel_opt.graph.lowering import Lowered, LoweringError, Precision, Rule, is_known, lowers
from accel_opt.graph.walk import inner_graph


def _take(items: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(items, count))


@lowers("Scan")
def _scan(node: Node, precision: Precision) -> Rule:
    """Each recurrent output is a buffer over time, which a step reads at its taps and writes in place."""
    info = node.op.info
    if info.as_while:
        raise LoweringError(
            "A scan that ends with `until` cannot be lowered: XLA needs the number of steps to follow from "
            "shapes or constants. Run all the steps, and mask those past the end with T.switch."
        )
    body = Lowered(*inner_graph(node.op), precision)
    reads = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (len(reads) - len(info.mit_mot_in_slices))]
    # State of which only the last value is kept, such as a random stream.
    n_untraced = info.n_untraced_sit_sot if hasattr(info, "n_untraced_sit_sot") else info.n_shared_outs

    def scan(n_steps: Any, *operands: Any) -> list[Any]:
        rest, n_steps = iter(operands), int(n_steps)
        sequences = [sequence[:n_steps] for sequence in _take(rest, info.n_seqs)]
        buffers, untraced = _take(rest, len(reads)), _take(rest, n_untraced)
        lengths, constants = _take(rest, info.n_nit_sot), list(rest)

        def step(carry: Any, items: Sequence[Any]) -> Any:
            t, buffers, untraced = carry
            past = [b[t + tap - min(taps)] for b, taps in zip(buffers, reads, strict=True) for tap in taps]
            results = iter(body(*items, *past, *untraced, *constants))
            written = []
            for buffer, in_taps, out_taps in zip(buffers, reads, writes, strict=True):
                for tap in out_taps:
                    value = jnp.asarray(next(results), buffer.dtype)
                    buffer = jax.lax.dynamic_update_index_in_dim(buffer, value, t + tap - min(in_taps), 0)
                written.append(buffer)
            stacked = _take(results, info.n_nit_sot)
            return (t + 1, written, list(results)), stacked

        start = (jnp.int32(0), buffers, untraced)
        (_, buffers, untraced), stacked = jax.lax.scan(step, start, sequences, length=n_steps)
        return [*buffers, *map(_pad, stacked, lengths), *untraced]

    first_constant = len(body.inputs) - info.n_non_seqs
    for position, user in body.static_inputs.items():
        if position < first_constant:
            raise LoweringError(
                f"{op_name(user.outputs[0])} inside a scan has a shape that changes from step to step, which "
                "XLA cannot compile. Use a fixed shape and a mask."
            )
    first_length = 1 + info.n_seqs + len(reads) + n_untraced
    shift = len(node.inputs) - len(body.inputs)
    static = [
        0,
        *range(first_length, first_length + info.n_nit_sot),
        *(p + shift for p in body.static_inputs),
    ]
    return Rule(scan, static=static, folds=False)


def _pad(stacked: Any, length: Any) -> Any:
    """A truncated gradient runs fewer steps than its outputs have rows."""
    missing = int(length) - len(stacked)
    return jnp.pad(stacked, [(0, missing)] + [(0, 0)] * (stacked.ndim - 1)) if missing > 0 else stacked


@lowers("OpFromGraph")
def _op_from_graph(node: Node, precision: Precision) -> Rule:
    body = Lowered(*inner_graph(node.op), precision)
    return Rule(body, static=body.static_inputs, folds=False)


@lowers("IfElse")
def _if_else(node: Node, _: Precision) -> Rule:
    count = len(node.outputs)

    def choose(condition: Any, *branches: Any) -> list[Any]:
        pairs = list(zip(branches[:count], branches[count:], strict=True))
        if is_known(condition):
            return [a if condition else b for a, b in pairs]
        if any(a.shape != b.shape for a, b in pairs):
            raise ValueError("both branches must have the same shape")
        return [jnp.where(condition, a, b) for a, b in pairs]

    return Rule(choose, folds=False)


@lowers("CheckAndRaise", "Assert")
def _assertion(node: Node, _: Precision) -> Rule:
    """Assertions on shapes are checked while tracing. XLA has no way to raise for the others."""

    def check(x: Any, *conditions: Any) -> Any:
        if any(is_known(condition) and not condition for condition in conditions):
            raise ValueError(node.op.msg)
        return x

    return Rule(check)
