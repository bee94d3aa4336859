"""The engine that holds a learner's state between calls, and compiles a step, or a run of them, as one program."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.staging import StagedProgram
from accel_opt.optim.stages import Arrays, Stages, over_minibatches, picked
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Engine, Held, Parts, Traced

# The counts follow the norms in one array, since each array that comes back costs as much as a small layer.
_COUNTS = 5
# float32 holds it, and a run of steps more.
_MOST_IN_A_ROW = 1 << 23


class StepEngine(Engine):
    def __init__(self, parts: Parts, stages: Stages) -> None:
        super().__init__(parts, stages)
        holders = [parts.vector, self.rule_state, self.unsent]
        self._step, self._steps = (
            parts.staged(name, trace, stages.computations, writes=holders, jit=stages.ranks.jit)
            for name, trace in [("step", self._trace_step), ("steps", self._trace_steps)]
        )

    def _trace_one(
        self,
        state: LearnerState,
        arrays: Arrays,
        weight: jax.Array,
        rate: jax.Array,
        by_rows: jax.Array,
        edited: jax.Array,
    ) -> tuple[LearnerState, list[jax.Array]]:
        state, (*outputs, norms), grad = self.stages.step(state, arrays, weight, rate, by_rows > 0, edited > 0)
        empty = (grad.weight == 0) & (True if grad.due is None else grad.due)
        counts = [state.steps.low, state.skipped, state.skipped_in_a_row, state.fault, empty]
        return state, [*outputs, jnp.append(norms, jnp.stack(counts, dtype=self.dtype))]

    def _trace_step(self, scope: Scope, held: Held, numbers: jax.Array, pick: jax.Array, *arrays: jax.Array) -> Traced:
        in_a_row, *others = numbers
        state, results = self._trace_one(self.state_in(scope, held, in_a_row), picked(arrays, pick), *others)
        return *self.to_keep(state), results

    def _trace_steps(
        self, scope: Scope, held: Held, numbers: jax.Array, picks: jax.Array, *arrays: jax.Array
    ) -> Traced:
        weights, rates = numbers[3:].reshape(2, -1)

        def one(state: LearnerState, arrays: Arrays, weight: jax.Array) -> tuple[LearnerState, list[jax.Array]]:
            return self._trace_one(state, arrays, weight, rates[state.steps.low], *numbers[1:3])

        state, results = over_minibatches(one, self.state_in(scope, held, numbers[0]), arrays, picks, weights)
        return *self.to_keep(state), results

    def step(
        self, arrays: Sequence[np.ndarray], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        progress = self.parts.progress
        numbers = np.array(
            [min(progress.skipped_in_a_row, _MOST_IN_A_ROW), weight, progress.rate(), by_rows, self._edited()],
            self.dtype,
        )
        *outputs, report = self._fetch(self._step, numbers, pick, arrays)
        self._count(*report[-_COUNTS:].tolist())
        return [*outputs, report[:-_COUNTS]]

    def steps(
        self, arrays: Sequence[np.ndarray], weights: np.ndarray, picks: np.ndarray, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        progress = self.parts.progress
        in_a_row, rates = min(progress.skipped_in_a_row, _MOST_IN_A_ROW), progress.rates(len(picks), self.dtype)
        numbers = np.concatenate([[in_a_row, by_rows, self._edited()], weights, rates], dtype=self.dtype)
        *outputs, reports = self._fetch(self._steps, numbers, picks, arrays)
        applied, skipped, in_a_row, fault, _ = reports[-1, -_COUNTS:].tolist()
        self._count(applied, skipped, in_a_row, fault, float(reports[:, -1].max()))
        return [*outputs, reports[:, :-_COUNTS]]

    def _edited(self) -> bool:
        return self.compares_edits and self.parts.vector.may_be_edited()

    def _fetch(
        self, program: StagedProgram, numbers: np.ndarray, picks: np.ndarray | None, arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        return program.fetch(numbers, picks, *arrays)

    def _count(self, applied: float, skipped: float, in_a_row: float, fault: float, empty: float) -> None:
        self.parts.progress.advance(int(applied), int(skipped), int(in_a_row))
        if applied and self.compares_edits:
            self.parts.vector.forget_edits()
        self.raise_fault(int(fault))
        if empty:
            raise ValueError("Every rank's batch is empty, or has weight 0: there is no gradient to step by.")
