"""Loops, branches and ops that hold a graph of their own. All are written out in line."""

import itertools
from collections.abc import Iterator

from accel_opt.graph.fence import Chain, Fence
from accel_opt.graph.library import Node
from accel_opt.graph.onnx.arithmetic import computed_as
from accel_opt.graph.onnx.builder import Builder, Value
from accel_opt.graph.onnx.translation import as_function, require_known, writes
from accel_opt.graph.walk import held_graph, inner_graph


@writes("OpFromGraph", Fence, Chain)
def inline(builder: Builder, node: Node, *arguments: Value) -> list[Value]:
    graph = held_graph(node.op)
    assert graph
    return as_function(builder, *graph)(*arguments)


@writes("IfElse")
def _if_else(builder: Builder, node: Node, condition: Value, *branches: Value) -> list[Value]:
    """As under XLA, both branches are computed, and they must have one shape."""
    count = len(node.outputs)
    if condition.known is not None:
        return list(branches[:count] if condition.known else branches[count:])
    wide = [builder.cast(x, computed_as(x.dtype)) for x in branches]
    return [builder("Where", builder.cast(condition, bool), a, b) for a, b in zip(wide, wide[count:], strict=False)]


def _take(items: Iterator[Value], count: int) -> list[Value]:
    return list(itertools.islice(items, count))


@writes("Scan")
def _scan(builder: Builder, node: Node, n_steps: Value, *operands: Value) -> list[Value]:
    """A recurrent output comes as a buffer over time, whose first rows are its initial values."""
    info, rest = node.op.info, iter(operands)
    if info.as_while:
        raise NotImplementedError("if it ends with `until`")
    if info.mit_mot_in_slices:
        raise NotImplementedError("if it is the gradient of another")
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    n_untraced = info.n_untraced_sit_sot if hasattr(info, "n_untraced_sit_sot") else info.n_shared_outs
    sequences, buffers, untraced = _take(rest, info.n_seqs), _take(rest, len(taps)), _take(rest, n_untraced)
    lengths = [builder.lengths(buffer)[0] for buffer in buffers] + _take(rest, info.n_nit_sot)
    constants, step = list(rest), as_function(builder, *inner_graph(node.op))

    def row(x: Value, t: int) -> Value:
        return builder("Gather", x, builder.integers(t))

    histories = [[row(buffer, t) for t in range(-min(own))] for buffer, own in zip(buffers, taps, strict=True)]
    histories += [[] for _ in range(info.n_nit_sot)]
    for t in range(int(require_known(n_steps, "its number of steps"))):
        past = [history[tap] for history, own in zip(histories, taps, strict=False) for tap in own]
        results = step(*(row(sequence, t) for sequence in sequences), *past, *untraced, *constants)
        for history, result in zip(histories, results, strict=False):
            history.append(result)
        untraced = results[len(histories) :]
    stacked = []
    for history, length, output in zip(histories, lengths, node.outputs, strict=False):
        kept = history[-int(require_known(length, "its number of steps")) :]
        stacked.append(
            builder("Concat", *(builder.with_axes(builder.cast(x, output.dtype), [0]) for x in kept), axis=0)
        )
    return [*stacked, *untraced]
