"""Every rank takes the same step: gradient, all-reduce, update."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.residency import Slot
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy, copy_from_rank_0, start_from_rank_0
from accel_opt.optim.update import keep_if
from sync.allreduce import AllReduce


@dataclasses.dataclass(frozen=True)
class Sync(Strategy):
    """Ranks average their gradients, each by its weight, and clip and apply the mean."""

    def _start(self, parts: Parts) -> Engine:
        return SyncEngine(parts)


class SyncEngine(Engine):
    """The message is weight·gradient, the weight, and the learning rate of rank 0 (from the others, 0).

    One sum so yields the weighted mean, and one rate for all, whatever each rank's own schedule says.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        start_from_rank_0(parts)
        objective, update = parts.objective, parts.update
        parts.world.require_same(update.description, name="the update rule and clipping")
        copy_from_rank_0(parts.world, [cell for c in update.computations for cell in c.reads], "the rule's variables")
        self._length = objective.layout.size + 2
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

    def _trace_gradient(self, scope: Scope, held: Any, arrays: Any, tail: Any, pick: Any) -> tuple[Scope, Any, Any]:
        g, outputs, changes = self.parts.objective.gradient(scope, held[1], arrays, pick)
        message = jnp.append(keep_if(tail[0] > 0, tail[0] * g, jnp.zeros_like(g)), tail)
        return {}, [message], (outputs, [changes[cell.number] for cell in self._side_effects])

    def _trace_update(self, scope: Scope, held: Any, total: Any) -> tuple[Scope, Any, Any]:
        theta, state = held
        theta, state, changes, report = self.parts.update(scope, theta, state, total[:-2] / total[-2], total[-1])
        return changes, [theta, state], report

    def step(self, arrays: Sequence[Any], weight: float, pick: Any = None) -> list[np.ndarray]:
        rate = 0 if self.parts.world.rank else self.parts.progress.rates(1, self.dtype)[0]
        tail = np.array([weight, rate], self.dtype)
        if is_empty(arrays):
            outputs, side_effects = self._outputs_of_nothing(), []
            total = self._all_reduce(np.pad(tail, (self._length - 2, 0)))
        else:
            outputs, side_effects = self._gradient(arrays, tail, pick)
            total = self._all_reduce(np.asarray(self._message.value))
        if not total[-2]:
            raise ValueError("Every rank's batch is empty, or has weight 0: there is no gradient to step by.")
        report = np.array(self._update(total))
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

    def have_data(self, weights: np.ndarray) -> np.ndarray:
        return np.any(self.parts.world.gather(weights > 0, name="the minibatches' weights"), axis=0)

    def tally(self, amount: int) -> int:
        return super().tally(sum(self.parts.world.gather(amount, name="tally")))

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self._all_reduce.close()


def is_empty(arrays: Sequence[Any]) -> bool:
    return next((not len(array) for array in arrays if getattr(array, "ndim", 0)), False)
