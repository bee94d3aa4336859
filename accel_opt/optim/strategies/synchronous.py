"""Every rank takes the same step: gradient, all-reduce, update."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.residency import Slot
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy, start_from_rank_0
from accel_opt.optim.update import keep_if
from sync.allreduce import AllReduce


@dataclasses.dataclass(frozen=True)
class Sync(Strategy):
    """Ranks average their gradients, each by its weight, and clip and apply the mean."""

    def _start(self, parts: Parts) -> Engine:
        return SyncEngine(parts)


class SyncEngine(Engine):
    """The message is weight·gradient followed by the weight, so that one sum yields the weighted mean."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        start_from_rank_0(parts)
        objective, update = parts.objective, parts.update
        self._length = objective.layout.size + 1
        self._all_reduce = AllReduce(parts.world, self._length, self.dtype, "the gradient all-reduce")
        # The message is donated back, so that a large one is not allocated anew for each step.
        self._message = Slot(np.zeros(self._length, self.dtype))
        # What the loss itself updates (batch statistics, say) waits until the step is known to be good.
        self._side_effects = [c for c in objective.computation.writes if c not in objective.computation.streams]
        self._gradient = parts.program(
            "gradient",
            self._trace_gradient,
            [objective.computation],
            writes=[self._message],
            reads=[parts.vector],
        )
        self._update = parts.program(
            "update", self._trace_update, update.computations, writes=[parts.vector, self.rule_state]
        )

    def _trace_gradient(self, scope: Scope, held: Any, arrays: Any, weight: Any, pick: Any) -> tuple[Scope, Any, Any]:
        g, outputs, changes = self.parts.objective.gradient(scope, held[1], arrays, pick)
        message = jnp.append(keep_if(weight > 0, weight * g, jnp.zeros_like(g)), weight)
        return {}, [message], (outputs, [changes[cell.number] for cell in self._side_effects])

    def _trace_update(self, scope: Scope, held: Any, total: Any, rates: Any) -> tuple[Scope, Any, Any]:
        theta, state = held
        theta, state, changes, report = self.parts.update(scope, theta, state, total[:-1] / total[-1], rates[0])
        return changes, [theta, state], report

    def step(self, arrays: Sequence[Any], weight: float, pick: Any = None) -> list[np.ndarray]:
        rates = self.parts.progress.rates(1, self.dtype)
        if is_empty(arrays):
            outputs, side_effects = self._outputs_of_nothing(), []
            total = self._all_reduce(np.zeros(self._length, self.dtype))
        else:
            outputs, side_effects = self._gradient(arrays, np.array(weight, self.dtype), pick)
            total = self._all_reduce(np.asarray(self._message.value))
        if not total[-1]:
            raise ValueError("Every rank's batch is empty, or has weight 0: there is no gradient to step by.")
        report = np.array(self._update(total, rates))
        if side_effects and weight and np.isfinite(report[0]):
            for cell, value in zip(self._side_effects, side_effects, strict=True):
                cell.value = np.array(value)
        self.parts.progress.record([report[0]])
        return [*map(np.array, outputs), report]

    def _outputs_of_nothing(self) -> list[np.ndarray]:
        objective = self.parts.objective
        return [np.zeros((0,) * output.ndim, objective.precision(output.dtype)) for output in objective.outputs]

    def agree(self, value: Any, name: str) -> None:
        self.parts.world.require_same(value, name=name)

    def tally(self, amount: int) -> int:
        return super().tally(sum(self.parts.world.gather(amount, name="tally")))

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self._all_reduce.close()


def is_empty(arrays: Sequence[Any]) -> bool:
    return next((not len(array) for array in arrays if getattr(array, "ndim", 0)), False)
