"""The built-in rules by name. Those defined here are pure, elementwise functions of a flat vector and named state.

Being elementwise, a rule gives the same result on the whole vector as on its chunks, one by one.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _checks
from accel_opt.optim.built_in import BuiltInRule, incremented, one_minus_power
from accel_opt.optim.muon import Muon
from accel_opt.optim.rule import Applied, RuleState, Step, keep_if
from accel_opt.optim.vector import Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementwiseRule(BuiltInRule):
    elementwise = True

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        return {}

    def first_state(self, layout: Layout, theta: jax.Array | np.ndarray) -> RuleState:
        return self.initial_state(np.zeros(layout.size, layout.dtype))

    def accumulate(self, state: RuleState, g: jax.Array) -> RuleState:
        """The state after seeing ``g``."""
        return state

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        """The direction, given the state that has seen ``g``."""
        raise NotImplementedError

    def apply(self, step: Step) -> Applied:
        # The direction reads the guarded state. If it needed the old one, XLA would copy that before updating it.
        state = keep_if(step.ok, self.accumulate(step.state, step.gradient), step.state)
        following = self.moved(step.theta, self.direction(state, step.gradient), step.rate, step.treatment)
        return Applied(keep_if(step.ok, following, step.theta), state, {}, step.fault)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sgd(ElementwiseRule):
    """θ ← θ − ηg."""

    name = "sgd"
    linear = True

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        return g


@dataclasses.dataclass(frozen=True, kw_only=True)
class Momentum(ElementwiseRule):
    """b ← μb + g;  θ ← θ − ηb."""

    name = "momentum"
    linear = True
    momentum: float = 0.9

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        return {"velocity": zeros}

    def accumulate(self, state: RuleState, g: jax.Array) -> RuleState:
        return {"velocity": self.momentum * state["velocity"] + g}

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        return state["velocity"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nesterov(Momentum):
    """b ← μb + g;  θ ← θ − η(g + μb)."""

    name = "nesterov"

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        return g + self.momentum * state["velocity"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adagrad(ElementwiseRule):
    """a ← a + g²;  θ ← θ − ηg/√(a + ε)."""

    name = "adagrad"
    epsilon: float = 1e-6
    initial_accumulator: float = 0.0

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        return {"accumulator": zeros + self.initial_accumulator}

    def accumulate(self, state: RuleState, g: jax.Array) -> RuleState:
        return {"accumulator": state["accumulator"] + g * g}

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        return g / jnp.sqrt(state["accumulator"] + self.epsilon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RmsProp(ElementwiseRule):
    """a ← ρa + (1 − ρ)g²;  θ ← θ − ηg/√(a + ε).

    ``epsilon_outside`` divides by √a + ε, as PyTorch does. ``centered`` takes the square of the gradient's
    running mean off a. ``momentum`` accumulates the scaled gradient.
    """

    name = "rmsprop"
    rho: float = 0.9
    epsilon: float = 1e-6
    epsilon_outside: bool = False
    initial_accumulator: float = 0.0
    centered: bool = False
    momentum: float = 0.0

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        extras = [slot for slot, used in (("mean", self.centered), ("velocity", self.momentum)) if used]
        return {"accumulator": zeros + self.initial_accumulator, **dict.fromkeys(extras, zeros)}

    def accumulate(self, state: RuleState, g: jax.Array) -> RuleState:
        new = {"accumulator": self.rho * state["accumulator"] + (1 - self.rho) * g * g}
        if self.centered:
            new["mean"] = self.rho * state["mean"] + (1 - self.rho) * g
        if self.momentum:
            new["velocity"] = self.momentum * state["velocity"] + self._scaled(new, g)
        return new

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        return state["velocity"] if self.momentum else self._scaled(state, g)

    def _scaled(self, state: RuleState, g: jax.Array) -> jax.Array:
        square = state["accumulator"]
        if self.centered:
            square = jnp.maximum(square - state["mean"] ** 2, 0)  # Rounding can take it below 0.
        return g / (jnp.sqrt(square) + self.epsilon if self.epsilon_outside else jnp.sqrt(square + self.epsilon))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(ElementwiseRule):
    """m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  θ ← θ − η·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·m/(√v + ε).

    ``epsilon_after_correction`` adds ε to the bias-corrected root instead, as PyTorch and optax do.
    """

    name = "adam"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    epsilon_after_correction: bool = False

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        return {"m": zeros, "v": zeros, "t": np.zeros((), np.int64)}

    def accumulate(self, state: RuleState, g: jax.Array) -> RuleState:
        m = self.beta1 * state["m"] + (1 - self.beta1) * g
        v = self.beta2 * state["v"] + (1 - self.beta2) * g * g
        return {"m": m, "v": v, "t": incremented(state["t"])}

    def corrections(self, t: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """What multiplies m, and what is added to √v."""
        root = jnp.sqrt(one_minus_power(self.beta2, t))
        epsilon = self.epsilon * root if self.epsilon_after_correction else self.epsilon
        return root / one_minus_power(self.beta1, t), epsilon

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        factor, epsilon = self.corrections(state["t"].astype(g.dtype))
        return factor * state["m"] / (jnp.sqrt(state["v"]) + epsilon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam, but the decay leaves the gradient alone: θ ← θ − η·wd·θ, beside Adam's step."""

    name = "adamw"
    decays_gradient = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RAdam(Adam):
    """Adam's step times √((ρ − 4)(ρ − 2)R/((R − 4)(R − 2)ρ)), with R = 2/(1 − β₂) − 1 and ρ = R − 2tβ₂ᵗ/(1 − β₂ᵗ).

    While ρ < 5 the variance is unknown, and the step is η·m/(1 − β₁ᵗ) (Liu et al. 2020).
    """

    name = "radam"
    epsilon_after_correction: bool = True

    def direction(self, state: RuleState, g: jax.Array) -> jax.Array:
        t, beta, limit = state["t"].astype(g.dtype), self.beta2, 2 / (1 - self.beta2) - 1
        plain = state["m"] / one_minus_power(self.beta1, t)
        if limit <= 5:
            return plain
        # ρ is within 0.004 of 5 at the fifth step, so float32 is not asked which side it is on.
        first = next(n for n in itertools.count(6) if limit - 2 * n * beta**n / (1 - beta**n) >= 5)
        rho = jnp.maximum(limit - 2 * t / jnp.expm1(-t * math.log(beta)), 5)
        rectifier = jnp.sqrt((rho - 4) * (rho - 2) / rho * (limit / (limit - 4) / (limit - 2)))
        return jnp.where(t >= first, rectifier * super().direction(state, g), plain)


RULES: dict[str, type[BuiltInRule]] = {
    rule.name: rule for rule in (Sgd, Momentum, Nesterov, Adagrad, RmsProp, Adam, AdamW, RAdam, Muon)
}


def make_rule(name: str, arguments: Mapping[str, Any]) -> BuiltInRule:
    """The rule of that name, in any letter case."""
    rule = RULES.get(name.lower())
    if rule is None:
        raise ValueError(_checks.unknown("update rule", name, RULES))
    known = [field.name for field in dataclasses.fields(rule)]
    for key in arguments:
        if key not in known:
            raise ValueError(_checks.unknown(f"argument of {rule.name}:", key, known))
    return rule(**arguments)
