"""One process: gradient and update are one compiled function, and so is a run of steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy, require_data


@dataclasses.dataclass(frozen=True)
class Single(Strategy):
    """This process steps by itself, whatever other ranks do."""

    def _start(self, parts: Parts) -> Engine:
        return SingleEngine(parts)


class SingleEngine(Engine):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._computations = [parts.objective.computation, *parts.update.computations]
        holders = [parts.vector, self.rule_state]
        self._step = parts.staged("grad_and_update", self._trace_step, self._computations, writes=holders)
        self._steps = parts.staged("grad_and_update_many", self._trace_steps, self._computations, writes=holders)

    def _trace_step(self, scope: Scope, held: Any, rate: Any, pick: Any, *arrays: Any) -> tuple[Scope, Any, Any]:
        theta, state = held
        g, outputs, side_effects = self.parts.objective.gradient_parts(scope, theta, arrays, pick)
        theta, state, changes, report = self.parts.update.from_parts(scope, theta, state, g, rate)
        return changes | self.parts.side_effects(scope, side_effects, report), [theta, state], [*outputs, report]

    def _trace_steps(self, scope: Scope, held: Any, rates: Any, picks: Any, *arrays: Any) -> tuple[Scope, Any, Any]:
        def one(carry: Any, pick: Any) -> Any:
            changes, held, applied = carry
            changes, held, results = self._trace_step(scope | changes, held, rates[applied], pick, *arrays)
            return (changes, held, applied + jnp.isfinite(results[-1][0])), results

        written = {cell.number: scope[cell.number] for c in self._computations for cell in c.writes}
        (changes, held, _), results = jax.lax.scan(one, (written, held, jnp.int32(0)), picks)
        return changes, held, results

    def step(self, arrays: Sequence[Any], weight: float, pick: Any = None) -> list[np.ndarray]:
        require_data(weight)
        results = self._step.fetch(np.array(self.parts.progress.rate(), self.dtype), pick, *arrays)
        self.parts.progress.record([results[-1].item(0)])
        return results

    def steps(self, arrays: Sequence[Any], weights: np.ndarray, picks: np.ndarray) -> list[np.ndarray]:
        require_data(weights.min())
        rates = self.parts.progress.rates(len(picks), self.dtype)
        results = self._steps.fetch(rates, picks, *arrays)
        self.parts.progress.record(results[-1][:, 0].tolist())
        return results
