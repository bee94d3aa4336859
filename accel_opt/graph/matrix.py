"""The inverse and log-determinant of a matrix. The libraries' ``log(abs(det(w)))`` overflows for a large one."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import Apply, Node, Op, T, Variable
from accel_opt.graph.lowering import register_lowering


class _InverseAndLogDet(Op):
    __props__ = ()

    def make_node(self, matrix: Variable) -> Node:
        return Apply(self, [matrix], [matrix.type(), T.scalar(dtype=matrix.dtype)])

    def perform(self, node: Node, inputs: Sequence[np.ndarray], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = np.linalg.inv(inputs[0]), np.asarray(np.linalg.slogdet(inputs[0])[1])

    def pullback(self, inputs: Sequence[Variable], outputs: Any, upstream: Sequence[Variable]) -> list[Variable]:
        transposed = outputs[0].T
        rules = [lambda g: -T.dot(T.dot(transposed, g), transposed), lambda g: g * transposed]
        terms = [rule(g) for rule, g in zip(rules, upstream, strict=True) if hasattr(g.type, "dtype")]
        return [sum(terms[1:], terms[0])]

    if not hasattr(Op, "pullback"):
        L_op = pullback


@register_lowering(_InverseAndLogDet)
def _lower(op: _InverseAndLogDet, matrix: Any) -> list[Any]:
    return [jnp.linalg.inv(matrix), jnp.linalg.slogdet(matrix)[1]]


def inverse_and_log_det(matrix: Variable) -> list[Variable]:
    """W⁻¹ and log|det W|. XLA computes only the one that is used."""
    return list(_InverseAndLogDet()(matrix))
