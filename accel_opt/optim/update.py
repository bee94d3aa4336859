"""What happens to a gradient: weight decay, its norm, clipping, the rule, and the guard."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Scope
from accel_opt.optim import pieces
from accel_opt.optim.custom_rule import CustomRule
from accel_opt.optim.rules import Rule, State
from accel_opt.optim.vector import Layout


def keep_if(condition: Any, new: Any, old: Any) -> Any:
    """``new`` where ``condition`` holds, else the same entries of ``old``."""
    if isinstance(new, dict):
        return {key: keep_if(condition, value, old[key]) for key, value in new.items()}
    return jax.lax.select(condition, jnp.asarray(new), jnp.asarray(old))


class Update:
    def __init__(self, rule: Rule | CustomRule, clip: float | None, layout: Layout, statistics: bool) -> None:
        self.rule, self.statistics, self._clip, self._layout = rule, statistics, clip, layout
        self.computations: list[Computation] = [rule.computation] if isinstance(rule, CustomRule) else []

    @property
    def description(self) -> str:
        return f"{self.rule if isinstance(self.rule, Rule) else self.rule.name}, grad_norm_clip={self._clip}"

    def initial_state(self) -> State:
        zeros = np.zeros(self._layout.size, self._layout.dtype)
        return self.rule.initial_state(zeros) if isinstance(self.rule, Rule) else {}

    def decayed(self, theta: Any, g: Any) -> Any:
        decay = self.rule.gradient_decay if isinstance(self.rule, Rule) else 0
        return g + decay * theta if decay else g

    def squares(self, values: Any, start: Any = None) -> Any:
        """The sum of squares and, with statistics, each parameter's: of the vector, or of its chunk from ``start``."""
        sums = [_sum_of_squares(values)]
        if self.statistics:
            if start is not None:
                zeros = jnp.zeros(self._layout.size + len(values), values.dtype)
                values = jax.lax.dynamic_update_slice(zeros, values, [jnp.minimum(start, self._layout.size)])
            sums += [_sum_of_squares(values[span]) for span in self._layout.spans]
        return jnp.stack(sums)

    def _clipped(self, g: Any, norm: Any) -> Any:
        return g if self._clip is None else g * (self._clip / jnp.maximum(norm, self._clip))

    def prepare(self, theta: Any, g: Any) -> tuple[Any, Any]:
        """The gradient as the rule gets it, and the start of the step's report.

        A report is a vector: the gradient's norm before clipping and, with statistics, each parameter's
        gradient norm and then each parameter's step norm.
        """
        g = self.decayed(theta, g)
        report = jnp.sqrt(self.squares(g))
        return self._clipped(g, report[0]), report

    def finish(self, report: Any, step: Any) -> Any:
        """The whole report, given the change that was made to the vector."""
        return jnp.append(report, jnp.sqrt(self.squares(step)[1:])) if self.statistics else report

    def report_without_step(self, g: Any) -> Any:
        return self.finish(jnp.sqrt(self.squares(g)), jnp.zeros_like(g))

    def apply(self, scope: Scope, theta: Any, state: State, g: Any, rate: Any, norm: Any) -> tuple[Any, State, Scope]:
        """Clip and apply a decayed gradient, or a chunk of one. ``norm`` is that of the whole."""
        g, ok = self._clipped(g, norm), jnp.isfinite(norm)
        changes: Scope = {}
        if isinstance(self.rule, Rule):
            # The direction reads the guarded state. If it needed the old one, XLA would copy that before updating it.
            state = keep_if(ok, self.rule.accumulate(state, g), state)
            following = theta - rate * self.rule.direction(state, g, theta)
        else:
            following, changes = self.rule.step(scope, theta, g, rate)
        return keep_if(ok, following, theta), state, keep_if(ok, changes, scope)

    def __call__(self, scope: Scope, theta: Any, state: State, g: Any, rate: Any) -> tuple[Any, State, Scope, Any]:
        """The new vector, rule state and scope entries (the old ones if ``g`` is not finite), and the report."""
        g = self.decayed(theta, g)
        report = jnp.sqrt(self.squares(g))
        following, state, changes = self.apply(scope, theta, state, g, rate, report[0])
        return following, state, changes, self.finish(report, following - theta)

    def from_parts(
        self, scope: Scope, theta: Any, state: State, parts: Sequence[Any], rate: Any
    ) -> tuple[Any, State, Scope, Any]:
        """The same, from each parameter's gradient. Where that pays, they are never copied into one vector."""
        if self.statistics or not isinstance(self.rule, Rule) or not pieces.pay(parts):
            return self(scope, theta, state, self._layout.join(parts), rate)
        rule, cut = self.rule, pieces.of(parts, self._layout.dtype)
        gradients = [self.decayed(piece.read(theta), piece.values) for piece in cut]
        norm = jnp.sqrt(sum(map(_sum_of_squares, gradients)))
        ok, counts = jnp.isfinite(norm), {slot: value for slot, value in state.items() if not value.ndim}
        clipped = [(piece, self._clipped(g, norm)) for piece, g in zip(cut, gradients, strict=True)]
        for piece, g in clipped:
            before = piece.read(state | counts)
            state = piece.write(state, keep_if(ok, rule.accumulate(before, g), before))
        for piece, g in clipped:  # Only now: XLA would copy a state that is read between two writes.
            own = piece.read(theta)
            theta = piece.write(theta, keep_if(ok, own - rate * rule.direction(piece.read(state), g, own), own))
        return theta, state, {}, norm[None]


def _sum_of_squares(vector: Any) -> Any:
    return jnp.sum(vector * vector)  # Not a dot product, which older XLA runs as a scalar loop.
