"""The arithmetic between a mean gradient and new parameters: weight decay, norms, clipping, and the rule."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.optim import fused_adam, pieces
from accel_opt.optim.groups import Groups
from accel_opt.optim.rule import Applied, Rule, Step, Treatment
from accel_opt.optim.rules import Adam, ElementwiseRule
from accel_opt.optim.state import Fault
from accel_opt.optim.vector import Layout

#: Sums values over those who hold the gradient's chunks. It takes a fault, and returns it.
Total: TypeAlias = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
Square: TypeAlias = Callable[[jax.Array], jax.Array]
#: The norms by that way of squaring. It takes a fault, and returns it.
_Roots: TypeAlias = Callable[[Square, jax.Array], tuple[jax.Array, jax.Array]]
# Up to so many values, a condition costs a CPU more than the arithmetic that it would spare.
_SHORT = 1 << 13


def _square(values: jax.Array) -> jax.Array:
    return values * values


class Norms(NamedTuple):
    #: They stop at the dtype's largest number.
    values: jax.Array
    #: The whole norm times ``unit``, which is 1 unless the sum of squares has overflowed.
    scaled: jax.Array
    unit: jax.Array
    #: Whether the gradient is finite, and yet the rule's own squares of it would overflow.
    too_large: jax.Array | None
    #: The largest whole norm that may pass, if that is not the update's own.
    clip: jax.Array | None = None

    def fault_after(self, fault: jax.Array) -> jax.Array:
        return fault if self.too_large is None else Fault.OVERFLOW.where(self.too_large, fault)


class Update:
    """A vector of norms has the gradient's before clipping. With statistics each parameter's gradient's follow, and
    then each parameter's change's.
    """

    def __init__(self, rule: Rule, clip: float | None, layout: Layout, groups: Groups, statistics: bool) -> None:
        self.groups = groups
        self.rule, self.statistics, self._clip, self._layout = rule, statistics, clip, layout
        self.n_norms = 1 + 2 * len(layout.spans) if statistics else 1
        #: Whether the rule squares a gradient that no clip keeps small enough for that.
        self._may_overflow = not rule.linear and (clip is None or clip > math.sqrt(np.finfo(layout.dtype).max))

    @property
    def description(self) -> str:
        return f"{self.rule.description}{self.groups.description}, grad_norm_clip={self._clip}"

    def treatment(self, values: jax.Array, start: int | jax.Array | None) -> Treatment:
        """That of a whole vector, or of its chunk from ``start``."""
        return self.groups.treatment(self._layout, self.rule.weight_decay, start, len(values))

    def decayed(self, theta: jax.Array, g: jax.Array, start: int | jax.Array | None = None) -> jax.Array:
        """The gradient as the norm and the rule see it: with its decay, and 0 where it is frozen."""
        treatment = self.treatment(g, start)
        return treatment.unless_frozen(treatment.decayed(g, theta) if self.rule.decays_gradient else g, 0)

    def clipped(self, g: jax.Array, norms: Norms) -> jax.Array:
        if self._clip is None:
            return g
        # The product of the two factors could round to 0. The choice keeps XLA from forming it.
        unit, factor = self._clip_factors(norms)
        return jnp.where(unit < 1, g * unit, g) * factor

    def _clip_factors(self, norms: Norms) -> tuple[jax.Array | float, jax.Array | float]:
        if self._clip is None:
            return 1.0, 1.0
        clip = self._clip if norms.clip is None else norms.clip
        return norms.unit, clip / jnp.maximum(norms.scaled, clip * norms.unit)

    def squares(self, values: jax.Array, start: int | jax.Array | None = None, square: Square = _square) -> jax.Array:
        """The sum of squares and, with statistics, each parameter's: of the vector, or of its chunk from ``start``."""
        sums = [jnp.sum(square(values))]  # Not a dot product, which older XLA runs as a scalar loop.
        if self.statistics:
            if start is not None:
                zeros = jnp.zeros(self._layout.size + len(values), values.dtype)
                values = jax.lax.dynamic_update_slice(zeros, values, [jnp.minimum(start, self._layout.size)])
            sums += [jnp.sum(square(values[span])) for span in self._layout.spans]
        return jnp.stack(sums)

    def _pieces(self, g: jax.Array) -> list[pieces.Piece]:
        if not self.rule.elementwise or self.statistics or self.groups.description:
            return []
        return pieces.of(g) if pieces.are_written_in_place() or self._has_kernel() else []

    def _has_kernel(self) -> bool:
        return not self.groups.description and fused_adam.suits(self.rule, self._layout)

    def norms(self, g: jax.Array, theta: jax.Array | None = None) -> Norms:
        """Those of a whole gradient; given ``theta``, with its decay."""
        return self.measure(g, theta, None, lambda squares, fault: (squares, fault), jnp.int32(0))[0]

    def measure(
        self, g: jax.Array, theta: jax.Array | None, start: int | jax.Array | None, total: Total, fault: jax.Array
    ) -> tuple[Norms, jax.Array]:
        """The same for a chunk from ``start``. The norm is finite if the update can take the gradient."""

        def decayed(values: jax.Array, theta: jax.Array | None) -> jax.Array:
            return values if theta is None else self.decayed(theta, values, start)

        def own_sums(square: Square) -> jax.Array:
            if cut := self._pieces(g):
                return jnp.stack([sum(jnp.sum(square(decayed(piece.values, piece.read(theta)))) for piece in cut)])
            return self.squares(decayed(g, theta), start, square)

        def roots(square: Square, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
            squares, fault = total(own_sums(square), fault)
            return jnp.sqrt(squares), fault

        def scaled_down(values: jax.Array) -> jax.Array:
            # The choice keeps XLA from taking the factor out of the square, where it would round to 0.
            return _square(jnp.where(values == 0, 0, values * small))

        if self._may_overflow:
            return self._norms_for_squaring(roots, fault)
        limits = np.finfo(g.dtype)
        small = g.dtype.type(2.0 ** (-limits.maxexp * 5 // 8))
        if cpu.in_use():
            plain, fault = roots(_square, fault)
            again = functools.partial(roots, scaled_down, fault)
            scaled, fault = jax.lax.cond(jnp.isinf(plain[0]), again, lambda: (plain, fault))
        else:  # A GPU would wait longer for the condition than for the sum. One collective carries both.
            both, fault = total(jnp.stack([own_sums(_square), own_sums(scaled_down)]), fault)
            plain, scaled = jnp.sqrt(both)
            scaled = jnp.where(jnp.isinf(plain[0]), scaled, plain)
        unit = jnp.where(jnp.isinf(plain[0]), small, 1)
        values = jnp.where(jnp.isinf(plain) & jnp.isfinite(scaled), jnp.minimum(scaled / unit, limits.max), plain)
        return Norms(values, scaled[0], unit, None), fault

    def _norms_for_squaring(self, roots: _Roots, fault: jax.Array) -> tuple[Norms, jax.Array]:
        size, largest = self._layout.size, np.finfo(self._layout.dtype).max
        scale = 2.0 ** (size.bit_length() // 2 + 1)

        def carefully(fault: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Scaled so, the sum is infinite only if one square is. It is NaN if the gradient is not finite."""
            small, fault = roots(lambda values: values * values * scale**-2 + values * 0, fault)
            return small * scale, fault

        if cpu.in_use() and size > _SHORT:
            plain, fault = roots(_square, fault)
            values, fault = jax.lax.cond(jnp.isinf(plain[0]), carefully, lambda fault: (plain, fault), fault)
        else:
            values, fault = carefully(fault)
        # A rule that is not elementwise may take a norm of its own.
        too_large = values[0] > (largest if self.rule.elementwise else math.sqrt(largest))
        return Norms(values, values[0], jnp.ones_like(values[0]), too_large), fault

    def apply(self, step: Step, norms: Norms, start: int | jax.Array | None) -> Applied:
        """Decay and clip the step's gradient, by the ``norms`` of the whole, and let the rule apply it."""
        cut, by_xla = self._pieces(step.gradient), functools.partial(self._apply_whole, norms=norms, start=start)
        # Replicas that each update the whole vector must round alike, and one of them may lack the kernel.
        if self._has_kernel() and (step.ranks.size == 1 or start is not None):
            assert isinstance(self.rule, Adam)
            gradient = [piece.values for piece in cut] or [step.gradient]
            return fused_adam.apply(self.rule, step, gradient, self._clip_factors(norms), by_xla)
        if not cut:
            return by_xla(step)
        assert isinstance(self.rule, ElementwiseRule)
        gradients = [self.clipped(self.decayed(piece.read(step.theta), piece.values), norms) for piece in cut]
        return pieces.apply(self.rule, step, cut, gradients)

    def _apply_whole(self, step: Step, norms: Norms, start: int | jax.Array | None) -> Applied:
        gradient = self.clipped(self.decayed(step.theta, step.gradient, start), norms)
        return self.rule.apply(step._replace(gradient=gradient))
