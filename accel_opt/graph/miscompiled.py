"""The one kind of graph that is known to come out wrong without our compiler options.

On CPU, the fusion emitters of JAX before 0.10 can miscompile a strided convolution's second derivative. Our own
programs turn them off, but a caller's ``jax.jit`` takes no options from the functions within it.
"""

import os
import re
from collections.abc import Collection, Sequence

from accel_opt.graph import cpu
from accel_opt.graph.compiled import is_in_own_jit, is_tracing
from accel_opt.graph.library import Variable, op_name
from accel_opt.graph.lowering import CONVOLUTIONS
from accel_opt.graph.walk import SHAPE_OPS, held_graph, nodes_in_order, passed_in


def is_at_risk(outputs: Sequence[Variable]) -> bool:
    turned_off = re.search(r"--xla_cpu_use_fusion_emitters=(false|0)", os.environ.get("XLA_FLAGS", ""), re.IGNORECASE)
    return cpu.has_bad_emitters() and not turned_off and _search(outputs, ())[0]


def require_own_jit(*arguments: object) -> None:
    """For a graph that is at risk."""
    if is_tracing(arguments) and not is_in_own_jit():
        raise RuntimeError(
            "The graph has a second derivative of a strided convolution, which JAX before 0.10 can get wrong within "
            "your own jit. Compile your function with the learner's jit in place of jax.jit, set "
            "XLA_FLAGS=--xla_cpu_use_fusion_emitters=false, or upgrade JAX."
        )


def _search(outputs: Sequence[Variable], given: Collection[Variable]) -> tuple[bool, bool]:
    """Whether a convolution's gradient is the images or filters of a strided one; and whether there is any."""
    gradients = set(given)
    for node in nodes_in_order(outputs):
        name = op_name(node.outputs[0]) or ""
        makes_one = name in CONVOLUTIONS and "grad" in name.lower()
        if name in CONVOLUTIONS and max(getattr(node.op, "stride", None) or node.op.subsample) > 1:
            if not gradients.isdisjoint(node.inputs[: 1 if "_grad" in name else 2]):
                return True, True
        elif held := held_graph(node.op):
            inner = [held[0][n] for outer, n in passed_in(node).items() if node.inputs[outer] in gradients]
            found, makes_one = _search(held[1], inner)
            if found:
                return True, True
        if makes_one or (name not in SHAPE_OPS and not gradients.isdisjoint(node.inputs)):
            gradients.update(node.outputs)
    return False, bool(gradients)
