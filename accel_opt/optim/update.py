"""What happens to a gradient: weight decay, its norm, clipping, the rule, and the guard."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Scope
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

    def prepare(self, theta: Any, g: Any) -> tuple[Any, Any]:
        """The gradient as the rule gets it, and the start of the step's report.

        A report is a vector: the gradient's norm before clipping and, with statistics, each parameter's
        gradient norm and then each parameter's step norm.
        """
        if isinstance(self.rule, Rule) and self.rule.gradient_decay:
            g = g + self.rule.gradient_decay * theta
        norm = _norm(g)
        report = jnp.stack([norm, *self._norms(g)])
        return (g if self._clip is None else g * (self._clip / jnp.maximum(norm, self._clip))), report

    def finish(self, report: Any, step: Any) -> Any:
        """The whole report, given the change that was made to the vector."""
        return jnp.append(report, jnp.stack(self._norms(step))) if self.statistics else report

    def _norms(self, vector: Any) -> list[Any]:
        return [_norm(vector[span]) for span in self._layout.spans] if self.statistics else []

    def __call__(self, scope: Scope, theta: Any, state: State, g: Any, rate: Any) -> tuple[Any, State, Scope, Any]:
        """The new vector, rule state and scope entries (the old ones if ``g`` is not finite), and the report."""
        g, report = self.prepare(theta, g)
        ok = jnp.isfinite(report[0])
        changes: Scope = {}
        if isinstance(self.rule, Rule):
            # The direction reads the guarded state. If it needed the old one, XLA would copy that before updating it.
            state = keep_if(ok, self.rule.accumulate(state, g), state)
            following = theta - rate * self.rule.direction(state, g, theta)
        else:
            following, changes = self.rule.step(scope, theta, g, rate)
        following = keep_if(ok, following, theta)
        return following, state, keep_if(ok, changes, scope), self.finish(report, following - theta)


def _norm(vector: Any) -> Any:
    return jnp.sqrt(jnp.sum(vector * vector))  # Not a dot product, which older XLA runs as a scalar loop.
