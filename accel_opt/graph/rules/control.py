"""Loops, branches, assertions and ops that hold a graph of their own."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import checks, widths
from accel_opt.graph.checks import Checked
from accel_opt.graph.library import Node, Variable, op_name
from accel_opt.graph.lowering import (
    ASSERTIONS,
    Lowered,
    LoweringError,
    Precision,
    Rule,
    as_checked,
    held_rule,
    is_known,
    library_rule,
    lowers,
    only_if,
    rule_for,
)
from accel_opt.graph.rules.shapes import require_declared
from accel_opt.graph.walk import inner_graph, substitute


def _take(items: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(items, count))


@lowers("Scan")
def _scan(node: Node, precision: Precision) -> Rule:
    """Each recurrent output is a buffer over time, which a step reads at its taps and writes in place.

    The library may have cut it to the last rows. Then it is a ring, which is put in order at the end.
    """
    info = node.op.info
    if info.as_while:
        raise LoweringError(
            "A Scan that ends with `until` cannot be lowered: XLA needs the number of steps to follow from "
            "shapes or constants. Run all the steps, and mask those past the end with T.switch."
        )
    inputs, outputs = inner_graph(node.op)
    if (node.op.name or "").startswith("grad_of_"):
        outputs = substitute(outputs, {}, _without_effect)
    dependent = widths.reach(node, (inputs, outputs), set(range(len(node.inputs))) - precision.kept)
    kept = frozenset(range(len(inputs))) - dependent.inner_inputs if precision.kept else frozenset[int]()
    body = Lowered(inputs, outputs, dataclasses.replace(precision, kept=kept))
    reads = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (len(reads) - len(info.mit_mot_in_slices))]
    # State of which only the last value is kept, such as a random stream.
    n_untraced = info.n_untraced_sit_sot if hasattr(info, "n_untraced_sit_sot") else info.n_shared_outs

    def scan(n_steps: Any, *operands: Any) -> Checked:
        rest, n_steps = iter(operands), int(n_steps)
        sequences = [sequence[:n_steps] for sequence in _take(rest, info.n_seqs)]
        buffers, untraced = _take(rest, len(reads)), _take(rest, n_untraced)
        lengths, constants = _take(rest, info.n_nit_sot), list(rest)
        checked: list[bool] = []
        rings = [
            len(buffer) if n >= len(info.mit_mot_in_slices) and len(buffer) < n_steps - min(taps) else None
            for n, (buffer, taps) in enumerate(zip(buffers, reads, strict=True))
        ]

        def row(n: int, t: jax.Array, tap: int) -> jax.Array:
            place = t + tap - min(reads[n])
            return place if rings[n] is None else place % rings[n]

        def step(carry: Any, items: Sequence[Any]) -> Any:
            t, buffers, untraced, fault = carry
            past = [buffer[row(n, t, tap)] for n, buffer in enumerate(buffers) for tap in reads[n]]
            compute = functools.partial(body, *items, *past, *untraced, *constants)
            values, own = only_if(fault == 0, compute) if body.has_effect else compute()
            checked.append(own is not None)
            results, written = iter(values), []
            for n, buffer in enumerate(buffers):
                for tap in writes[n]:
                    value = jnp.asarray(next(results), buffer.dtype)
                    buffer = jax.lax.dynamic_update_index_in_dim(buffer, value, row(n, t, tap), 0)
                written.append(buffer)
            stacked = _take(results, info.n_nit_sot)
            untraced = [jnp.asarray(new, old.dtype) for new, old in zip(results, untraced, strict=True)]
            return (t + 1, written, untraced, checks.then(fault, own)), stacked

        start = (jnp.int32(0), buffers, untraced, jnp.int32(0))
        (_, buffers, untraced, fault), stacked = jax.lax.scan(step, start, sequences, length=n_steps)
        buffers = [
            buffer if ring is None else jnp.roll(buffer, min(taps) - n_steps, axis=0)
            for buffer, ring, taps in zip(buffers, rings, reads, strict=True)
        ]
        return Checked([*buffers, *map(_fit, stacked, lengths), *untraced], fault if any(checked) else None)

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
    return Rule(scan, static=static, folds=False, whole=precision.kept - dependent.inputs, has_effect=body.has_effect)


def _fit(stacked: Any, length: Any) -> Any:
    """A truncated gradient runs fewer steps than its outputs have rows, and an output that was cut has the last."""
    missing = int(length) - len(stacked)
    return jnp.pad(stacked, [(0, missing)] + [(0, 0)] * (stacked.ndim - 1)) if missing > 0 else stacked[-missing:]


def _without_effect(node: Node) -> Sequence[Variable] | None:
    """A scan's gradient computes each step again."""
    if op_name(node.outputs[0]) == "Fetch":
        raise LoweringError(
            "The gradient of a scan that receives from a channel would receive again. Receive before the scan, an "
            "array with a row for each step."
        )
    return node.inputs if op_name(node.outputs[0]) == "Emit" else None


@lowers("OpFromGraph")
def _op_from_graph(node: Node, precision: Precision) -> Rule:
    return _pad_gradient(node, precision) or held_rule(Lowered(*inner_graph(node.op), precision), precision)


def _pad_gradient(node: Node, precision: Precision) -> Rule | None:
    """For the modes that copy elements. PyTensor's graph is slow to rewrite, and for edges it leaves out a sum."""
    if len(node.inputs) != 4 or len(node.outputs) != 1 or op_name(node.inputs[2]) != "Pad":
        return None
    pad = node.inputs[2].owner
    if pad.inputs != node.inputs[:2] or pad.op.pad_mode not in ("edge", "reflect", "symmetric", "wrap"):
        return None
    forward = rule_for(pad, precision).function
    return Rule(lambda x, widths, _, top: jax.vjp(lambda x: forward(x, widths), x)[1](top), static=[1], folds=False)


@lowers("Blockwise")
def _blockwise(node: Node, precision: Precision) -> Rule:
    """An op mapped over leading axes. The library's rule would not use our rule for that op."""
    if type(node.op.core_op).__name__ == "Dot":  # One product, which XLA need not be given copies for.
        return Rule(library_rule(node.op, node))
    core = node.op._create_dummy_core_node(node.inputs, propagate_unbatched_core_inputs=True)
    rule, lead = rule_for(core, precision), node.op.batch_ndim(node)
    if not lead:
        return rule

    def mapped(*given: jax.Array) -> Checked:
        batch = np.broadcast_shapes(*(x.shape[:lead] for x in given))
        for variable, x in zip(node.inputs, given, strict=True):
            require_declared(variable, x.shape[:lead], batch)
        fixed = {n: x.reshape(x.shape[lead:]) for n, x in enumerate(given) if math.prod(x.shape[:lead]) == 1}
        rows = {
            n: jnp.broadcast_to(x, batch + x.shape[lead:]).reshape(math.prod(batch), *x.shape[lead:])
            for n, x in enumerate(given)
            if n not in fixed
        }

        def one(row: dict[int, jax.Array]) -> Checked:
            return as_checked(rule.function(*((fixed | row)[n] for n in range(len(given)))))

        results, faults = jax.vmap(one, axis_size=math.prod(batch))(rows)
        fault = None if faults is None else faults.max(initial=0)
        return Checked([x.reshape(batch + x.shape[1:]) for x in results], fault)

    return Rule(mapped, static=rule.static, folds=rule.folds, whole=rule.whole, has_effect=rule.has_effect)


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

    return Rule(choose, folds=False, branches=(range(1, 1 + count), range(1 + count, 1 + 2 * count)))


@lowers(*ASSERTIONS)
def _assertion(node: Node, _: Precision) -> Rule:
    """An assertion on shapes fails while tracing, and one on values gives a fault."""

    def check(x: Any, *conditions: Any) -> Checked:
        if any(is_known(condition) and not condition for condition in conditions):
            raise ValueError(node.op.msg)
        message = f"An assertion in the graph has failed: {node.op.msg}"
        unknown = [condition for condition in conditions if not is_known(condition)]
        return Checked([x], checks.first(checks.fault_if(c == 0, node.op.exc_type, message) for c in unknown))

    return Rule(check)
