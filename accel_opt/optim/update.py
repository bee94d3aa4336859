"""The arithmetic between a mean gradient and new parameters: weight decay, norms, clipping, and the rule."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.optim import pieces
from accel_opt.optim.rule import Applied, Rule, RuleState, Step
from accel_opt.optim.rules import ElementwiseRule
from accel_opt.optim.state import Fault
from accel_opt.optim.vector import Layout

#: Sums values over those who hold the gradient's chunks. It takes a fault, and returns it.
Total: TypeAlias = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Norms(NamedTuple):
    #: They stop at the dtype's largest number.
    values: jax.Array
    #: The whole norm times ``unit``, which is 1 unless the sum of squares has overflowed.
    scaled: jax.Array
    unit: jax.Array
    #: Whether the gradient is finite, and yet the rule's own squares of it would overflow.
    too_large: jax.Array | None

    def fault_after(self, fault: jax.Array) -> jax.Array:
        return fault if self.too_large is None else Fault.OVERFLOW.where(self.too_large, fault)


class Update:
    """A vector of norms has the gradient's before clipping. With statistics each parameter's gradient's follow, and
    then each parameter's change's.
    """

    def __init__(self, rule: Rule, clip: float | None, layout: Layout, statistics: bool) -> None:
        self.rule, self.statistics, self._clip, self._layout = rule, statistics, clip, layout
        self.n_norms = 1 + 2 * len(layout.spans) if statistics else 1
        self._may_overflow = not rule.linear and (clip is None or clip > math.sqrt(np.finfo(layout.dtype).max))

    @property
    def description(self) -> str:
        return f"{self.rule.description}, grad_norm_clip={self._clip}"

    def initial_state(self) -> RuleState:
        return self.rule.initial_state(np.zeros(self._layout.size, self._layout.dtype))

    def decayed(self, theta: jax.Array, g: jax.Array) -> jax.Array:
        return g + self.rule.gradient_decay * theta if self.rule.gradient_decay else g

    def clipped(self, g: jax.Array, norms: Norms) -> jax.Array:
        if self._clip is None:
            return g
        # The product of the two factors could round to 0. The choice keeps XLA from forming it.
        g = jnp.where(norms.unit < 1, g * norms.unit, g)
        return g * (self._clip / jnp.maximum(norms.scaled, self._clip * norms.unit))

    def squares(self, values: jax.Array, start: int | jax.Array | None = None) -> jax.Array:
        """The sum of squares and, with statistics, each parameter's: of the vector, or of its chunk from ``start``."""
        sums = [_sum_of_squares(values)]
        if self.statistics:
            if start is not None:
                zeros = jnp.zeros(self._layout.size + len(values), values.dtype)
                values = jax.lax.dynamic_update_slice(zeros, values, [jnp.minimum(start, self._layout.size)])
            sums += [_sum_of_squares(values[span]) for span in self._layout.spans]
        return jnp.stack(sums)

    def _pieces(self, g: jax.Array) -> list[pieces.Piece]:
        return pieces.of(g) if isinstance(self.rule, ElementwiseRule) and not self.statistics else []

    def norms(self, g: jax.Array, theta: jax.Array | None = None) -> Norms:
        """Those of a whole gradient; given ``theta``, with its decay."""
        return self.measure(g, theta, None, lambda squares, fault: (squares, fault), jnp.int32(0))[0]

    def measure(
        self, g: jax.Array, theta: jax.Array | None, start: int | jax.Array | None, total: Total, fault: jax.Array
    ) -> tuple[Norms, jax.Array]:
        """The same for a chunk from ``start``. The norm is finite if the gradient is."""
        cut = self._pieces(g)

        def decayed() -> list[jax.Array]:
            pairs = [(piece.values, piece.read(theta)) for piece in cut] or [(g, theta)]
            return [values if own is None else self.decayed(own, values) for values, own in pairs]

        def squares(parts: list[jax.Array]) -> jax.Array:
            return jnp.stack([sum(map(_sum_of_squares, parts))]) if cut else self.squares(parts[0], start)

        def scaled_down() -> tuple[jax.Array, jax.Array, jax.Array]:
            """The norms times ``unit``, the number of elements whose square overflows, and the fault."""
            parts = decayed()
            huge = sum(jnp.isinf(part * part).sum(dtype=g.dtype) for part in parts) if self._may_overflow else 0
            sums, later = total(jnp.append(squares([part * unit for part in parts]), huge), fault)
            return jnp.sqrt(sums[:-1]), sums[-1], later

        sums, fault = total(squares(decayed()), fault)
        limits, plain, overflowed = np.finfo(g.dtype), jnp.sqrt(sums), jnp.isinf(sums[0])
        unit = jnp.where(overflowed, g.dtype.type(2.0 ** (-limits.maxexp * 5 // 8)), 1)
        if cpu.in_use():
            scaled, huge, fault = jax.lax.cond(overflowed, scaled_down, lambda: (plain, g.dtype.type(0), fault))
        else:  # A GPU would wait longer for the condition than for the sum.
            scaled, huge, fault = scaled_down()
        values = jnp.where(jnp.isinf(plain) & jnp.isfinite(scaled), jnp.minimum(scaled / unit, limits.max), plain)
        # A rule that is not elementwise may take a norm of its own.
        too_large = jnp.isfinite(values[0]) & (huge > 0 if self.rule.elementwise else overflowed)
        return Norms(values, scaled[0], unit, too_large if self._may_overflow else None), fault

    def apply(self, step: Step, norms: Norms) -> Applied:
        """Decay and clip the step's gradient, by the ``norms`` of the whole, and let the rule apply it."""
        if cut := self._pieces(step.gradient):
            assert isinstance(self.rule, ElementwiseRule)
            gradients = [self.clipped(self.decayed(piece.read(step.theta), piece.values), norms) for piece in cut]
            return pieces.apply(self.rule, step, cut, gradients)
        return self.rule.apply(step._replace(gradient=self.clipped(self.decayed(step.theta, step.gradient), norms)))


def _sum_of_squares(vector: jax.Array) -> jax.Array:
    return jnp.sum(vector * vector)  # Not a dot product, which older XLA runs as a scalar loop.
