"""The arithmetic between a mean gradient and new parameters: weight decay, norms, clipping, and the rule."""

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.optim import pieces
from accel_opt.optim.rule import Applied, Rule, RuleState, Step
from accel_opt.optim.rules import ElementwiseRule
from accel_opt.optim.vector import Layout


class Update:
    """A vector of norms has the gradient's before clipping. With statistics each parameter's gradient's follow, and
    then each parameter's change's.
    """

    def __init__(self, rule: Rule, clip: float | None, layout: Layout, statistics: bool) -> None:
        self.rule, self.statistics, self._clip, self._layout = rule, statistics, clip, layout
        self.n_norms = 1 + 2 * len(layout.spans) if statistics else 1

    @property
    def description(self) -> str:
        return f"{self.rule.description}, grad_norm_clip={self._clip}"

    def initial_state(self) -> RuleState:
        return self.rule.initial_state(np.zeros(self._layout.size, self._layout.dtype))

    def decayed(self, theta: jax.Array, g: jax.Array) -> jax.Array:
        return g + self.rule.gradient_decay * theta if self.rule.gradient_decay else g

    def clipped(self, g: jax.Array, norm: jax.Array) -> jax.Array:
        return g if self._clip is None else g * (self._clip / jnp.maximum(norm, self._clip))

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

    def measure(self, theta: jax.Array, g: jax.Array, start: int | jax.Array | None = None) -> jax.Array:
        """The ``squares`` of the gradient with its decay."""
        if cut := self._pieces(g):
            return jnp.stack([sum(_sum_of_squares(self.decayed(piece.read(theta), piece.values)) for piece in cut)])
        return self.squares(self.decayed(theta, g), start)

    def apply(self, step: Step, norm: jax.Array) -> Applied:
        """Decay and clip the step's gradient, by the ``norm`` of the whole, and let the rule apply it."""
        if cut := self._pieces(step.gradient):
            assert isinstance(self.rule, ElementwiseRule)
            gradients = [self.clipped(self.decayed(piece.read(step.theta), piece.values), norm) for piece in cut]
            return pieces.apply(self.rule, step, cut, gradients)
        return self.rule.apply(step._replace(gradient=self.clipped(self.decayed(step.theta, step.gradient), norm)))


def _sum_of_squares(vector: jax.Array) -> jax.Array:
    return jnp.sum(vector * vector)  # Not a dot product, which older XLA runs as a scalar loop.
