"""Adam on a large vector on CPU, by the kernel in adam.cpp. XLA takes a pass over memory for each of θ, m and v."""

import ctypes
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt.graph.kernels import calling
from accel_opt.optim.built_in import incremented
from accel_opt.optim.rule import Applied, Rule, Step, keep_if
from accel_opt.optim.rules import Adam, AdamW
from accel_opt.optim.vector import Layout

# A shorter vector stays in the cache between the passes.
_SHORTEST = 1 << 16
# An element takes as long as so many multiplications of a product.
_WORK = 16


def library() -> ctypes.CDLL | None:
    # Without fused products, an element's bits do not depend on where in a vector or a thread's part it lies.
    return calling.library("adam", "-ffp-contract=off", "-fno-math-errno")


def suits(rule: Rule, layout: Layout) -> bool:
    is_large = layout.size >= _SHORTEST and layout.dtype == np.float32
    return type(rule) in (Adam, AdamW) and is_large and calling.is_allowed() and library() is not None


def apply(
    rule: Adam,
    step: Step,
    pieces: Sequence[jax.Array],
    factors: Sequence[ArrayLike],
    formula: Callable[[Step], Applied],
) -> Applied:
    """``pieces`` make up the gradient. It is decayed, and then clipped by two ``factors``. ``formula`` is XLA's way."""
    t, size = incremented(step.state["t"]), len(step.theta)
    decays = (rule.weight_decay, 0) if rule.decays_gradient else (0, rule.weight_decay)
    moments = rule.beta1, 1 - rule.beta1, rule.beta2, 1 - rule.beta2
    scalars = [step.ok, decays[0], *factors, *moments, *rule.corrections(t.astype(np.float32)), decays[1], step.rate]

    def kernel(*arrays: jax.Array) -> list[jax.Array]:
        return calling.update("adam", [calling.threads_for(_WORK * size, size)], arrays[:3], *arrays[3:])

    def by_xla(theta: jax.Array, gradient: jax.Array, rate: jax.Array, state: dict, ok: jax.Array) -> list[jax.Array]:
        applied = formula(step._replace(theta=theta, gradient=gradient, rate=rate, state=state, ok=ok))
        return [applied.theta, applied.state["m"], applied.state["v"]]

    operands = [step.theta, step.gradient, step.rate, step.state, step.ok]
    arrays = [step.theta, step.state["m"], step.state["v"], jnp.stack(scalars, dtype=np.float32), *pieces]
    theta, m, v = calling.differentiable(kernel, by_xla, operands, arrays)
    return Applied(theta, {"m": m, "v": v, "t": keep_if(step.ok, t, step.state["t"])}, {}, step.fault)
