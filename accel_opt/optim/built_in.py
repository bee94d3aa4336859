"""What the rules that have a name share: checked arguments, weight decay, and a count of steps."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _checks
from accel_opt.optim.rule import Rule, Treatment

_FRACTIONS = ("momentum", "rho", "beta1", "beta2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuiltInRule(Rule):
    """θ ← θ − η·direction. ``weight_decay`` adds wd·θ to the gradient before its norm is taken, or to the direction."""

    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, label = getattr(self, field.name), f"{self.name}'s {field.name}"
            if field.type is not bool:
                below = 1 if field.name in _FRACTIONS else math.inf
                number = _checks.real(label, value, positive=field.name == "epsilon", below=below)
                object.__setattr__(self, field.name, number)
            elif not isinstance(value, bool | np.bool_):
                raise ValueError(f"{label} must be True or False, not {value!r}.")

    @property
    def description(self) -> str:
        return str(self)

    def moved(self, theta: jax.Array, direction: jax.Array, rate: jax.Array, treatment: Treatment) -> jax.Array:
        return treatment.moved(theta, direction if self.decays_gradient else treatment.decayed(direction, theta), rate)


def incremented(t: jax.Array) -> jax.Array:
    """It stops at the top of its range."""
    return t + (t < jnp.iinfo(t.dtype).max)


def one_minus_power(beta: float, t: jax.Array) -> jax.Array:
    """1 − βᵗ, without the cancellation that costs float32 three digits at β = 0.999."""
    return -jnp.expm1(t * math.log(beta)) if beta else jnp.ones_like(t)
