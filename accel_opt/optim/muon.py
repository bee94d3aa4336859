"""Muon (Jordan et al. 2024), in optax's form."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.optim.built_in import BuiltInRule, incremented, one_minus_power
from accel_opt.optim.rule import Applied, RuleState, Step, agreed
from accel_opt.optim.vector import Layout

_ITERATIONS = 5
# They make the singular values approach 1 fast, and in exchange leave them within about 0.3 of it.
_A, _B, _C = 3.4445, -4.775, 2.0315


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(BuiltInRule):
    """Each matrix, read as (in, out), steps by its orthogonalized Nesterov momentum times √max(1, out/in).

    With ``match_rms`` the factor is 0.2·√max(in, out), which gives steps of the size of AdamW's. All other parameters
    take Adam's step with Nesterov momentum. The decay is AdamW's.
    """

    name = "muon"
    decays_gradient = False
    momentum: float = 0.95
    match_rms: bool = False
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def first_state(self, layout: Layout, theta: jax.Array | np.ndarray) -> RuleState:
        zeros = {key: np.zeros(shape, layout.dtype) for key, shape in zip(layout.keys, layout.shapes, strict=True)}
        squares = {f"v/{key}": value for key, value in zeros.items() if value.ndim != 2}
        return {f"m/{key}": value for key, value in zeros.items()} | squares | {"t": np.zeros((), np.int64)}

    def apply(self, step: Step) -> Applied:
        layout, state, directions = step.layout, {"t": incremented(step.state["t"])}, []
        t = state["t"].astype(layout.dtype)
        for key, g in zip(layout.keys, layout.split(step.gradient), strict=True):
            beta = self.momentum if g.ndim == 2 else self.beta1
            m = state[f"m/{key}"] = beta * step.state[f"m/{key}"] + (1 - beta) * g
            ahead = beta * m / one_minus_power(beta, t + 1) + (1 - beta) * g / one_minus_power(beta, t)
            if g.ndim == 2:
                directions.append(self._scale(*g.shape) * self._orthogonalized(ahead))
            else:
                v = state[f"v/{key}"] = self.beta2 * step.state[f"v/{key}"] + (1 - self.beta2) * g * g
                directions.append(ahead / (jnp.sqrt(v / one_minus_power(self.beta2, t)) + self.epsilon))
        theta = self.moved(step.theta, layout.join(directions), step.rate, step.treatment)
        return agreed(step, theta, state, sums=True)

    def _scale(self, n_in: int, n_out: int) -> float:
        return 0.2 * math.sqrt(max(n_in, n_out)) if self.match_rms else math.sqrt(max(1, n_out / max(n_in, 1)))

    def _orthogonalized(self, matrix: jax.Array) -> jax.Array:
        """By a Newton-Schulz iteration, on the side that has the smaller square."""
        tall = matrix.shape[0] > matrix.shape[1]
        x = (matrix.T if tall else matrix) / (jnp.linalg.norm(matrix) + self.epsilon)
        for _ in range(_ITERATIONS):
            square = x @ x.T
            x = _A * x + (_B * square + _C * (square @ square)) @ x
        return x.T if tall else x
