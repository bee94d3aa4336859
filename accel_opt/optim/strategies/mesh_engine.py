"""Stepping together by XLA's collectives, which need the same executable on every rank.

A user's loss cannot be padded exactly, and the ranks' batches may differ in shape. So each compiles its gradient by
itself, and they share only a program for the other stages, whose shapes are fixed.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.program import Program
from accel_opt.graph.residency import Container
from accel_opt.optim.stages import Stages, picked
from accel_opt.optim.state import Gradient
from accel_opt.optim.strategies.engine import Engine, Held, Parts, Traced
from accel_opt.optim.strategies.stepping import Numbers
from accel_opt.optim.strategies.sync_engine import SyncEngine


@dataclasses.dataclass(frozen=True)
class _Uses:
    """Stands for a computation in a program that needs its tensors, but does not run it."""

    reads: Sequence[Container]
    writes: Sequence[Container]
    streams: Collection[Container] = ()
    static: Collection[Container] = ()
    convolves: bool = False


@dataclasses.dataclass(frozen=True)
class _TwoPrograms:
    gradient: Program
    others: Program

    def __call__(self, numbers: np.ndarray, earlier: jax.Array | None, *batch: object) -> list[jax.Array]:
        fault, grad, outputs = self.gradient(numbers, earlier, *batch)
        return [*outputs, *self.others(numbers, earlier, fault, grad)]

    def fetch(self, *arguments: Any) -> list[np.ndarray]:
        return list(map(np.array, jax.device_get(self(*arguments))))


class MeshEngine(SyncEngine):
    def __init__(self, parts: Parts, stages: Stages, check_every: int | None, rounded_for: Sequence[int]) -> None:
        super().__init__(parts, stages, check_every, rounded_for)
        loss, rule = parts.objective.computation, parts.update.rule
        applying = [computation for computation in rule.computations if computation not in rule.observers]
        applying += filter(None, [parts.objective.followers])
        on_the_batch = [loss, *rule.observers]
        uses = _Uses(
            reads=[x for c in rule.observers for x in c.reads if x not in c.streams and x not in c.static],
            writes=[x for c in on_the_batch for x in c.writes if x not in c.streams],
        )
        self._step = _TwoPrograms(
            parts.program("gradient", self._trace_gradient, on_the_batch, reads=self._holders),
            parts.program("update", self._trace_others, [*applying, uses], writes=self._holders, jit=stages.ranks.jit),
        )
        self._started_steps = 0

    def _trace_gradient(
        self, scope: Scope, held: Held, array: jax.Array, earlier: jax.Array | None, pick: jax.Array, *arrays: jax.Array
    ) -> tuple[Scope, Sequence[Any], Any]:
        numbers = Numbers.of(array)
        state = self._begin(scope, held, numbers, earlier)
        state, grad, outputs = self.stages.gradient(
            state, picked(arrays, pick), numbers.weights[0], numbers.rate(state), numbers.by_rows
        )
        return {}, (), (state.fault, grad, outputs)

    def _trace_others(
        self, scope: Scope, held: Held, array: jax.Array, earlier: jax.Array | None, fault: jax.Array, grad: Gradient
    ) -> Traced:
        numbers = Numbers.of(array)
        state = self._begin(scope, held, numbers, earlier)._replace(fault=fault)
        state, norms, grad = self.stages.after_gradient(state, grad, numbers.edited)
        return *self.to_keep(state), self._report(state, norms, grad, earlier)

    def start_step(self, arrays: Sequence[Any], weight: float, *, by_rows: bool) -> list[jax.Array] | None:
        # Each rank learns the count of updates whenever its program asks. So all wait when the replicas may be due.
        self._started_steps += 1
        if self._replicas.period and self._started_steps % self._replicas.period == 0:
            return None
        return super().start_step(arrays, weight, by_rows=by_rows)

    def steps(
        self, arrays: Sequence[np.ndarray], weights: np.ndarray, picks: np.ndarray, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        """In one program if every rank has the same shapes, and else one by one."""
        shapes = self.parts.world.gather([np.shape(array) for array in (picks, *arrays)], name="a run of steps")
        if all(own == shapes[0] for own in shapes):
            return super().steps(arrays, weights, picks, by_rows=by_rows)
        return Engine.steps(self, arrays, weights, picks, by_rows=by_rows)
