"""The engine that holds a learner's state between calls, and compiles a step, or a run of them, as one program."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.program import Holder
from accel_opt.optim.stages import Arrays, Stages, over_minibatches, picked
from accel_opt.optim.state import Gradient, LearnerState
from accel_opt.optim.strategies.engine import Engine, Held, Parts, Traced
from accel_opt.optim.vector import DeviceVector

# The counts follow the norms in one array, since each array that comes back costs as much as a small layer.
_COUNTS = 5
# float32 holds it, and a run of steps more.
_MOST_IN_A_ROW = 1 << 23
# The host may be so many steps ahead of the device. It cannot know which were skipped, so each gets this many rates.
_MOST_AHEAD = 32


class Step(Protocol):
    """A call returns results that are still on the device, and ``fetch`` waits for them."""

    def __call__(self, *arguments: Any) -> list[jax.Array]: ...
    def fetch(self, *arguments: Any) -> list[np.ndarray]: ...


class Numbers(NamedTuple):
    """What the host tells a program besides the batch. They travel as one array."""

    in_a_row: jax.Array
    by_rows: jax.Array
    edited: jax.Array
    #: One for each step of the call.
    weights: jax.Array
    #: By the number of updates since the host last counted them.
    rates: jax.Array

    @classmethod
    def of(cls, array: jax.Array, steps: int = 1) -> Self:
        return cls(array[0], array[1] > 0, array[2] > 0, array[3 : 3 + steps], array[3 + steps :])

    def rate(self, state: LearnerState) -> jax.Array:
        return self.rates[state.steps.low if len(self.rates) > 1 else 0]


class StepEngine(Engine):
    def __init__(self, parts: Parts, stages: Stages) -> None:
        super().__init__(parts, stages)
        self._holders: list[Holder] = [parts.vector, self.rule_state, self.unsent]
        self._step: Step
        self._step, self._steps = (
            parts.staged(name, trace, stages.computations, writes=self._holders, jit=stages.ranks.jit_for_variables)
            for name, trace in [("step", self._trace_step), ("steps", self._trace_steps)]
        )
        #: Those of the steps that are ahead.
        self._counts: jax.Array | None = None

    def _begin(self, scope: Scope, held: Held, numbers: Numbers, earlier: jax.Array | None) -> LearnerState:
        """``earlier`` has the counts of the steps that nobody has waited for."""
        state = self.state_in(scope, held, numbers.in_a_row)
        if earlier is None:
            return state
        applied, skipped, in_a_row, fault, _ = earlier.astype(np.int32)
        steps = state.steps._replace(low=applied)
        return state._replace(steps=steps, skipped=skipped, skipped_in_a_row=in_a_row, fault=fault)

    def _report(
        self, state: LearnerState, norms: jax.Array, grad: Gradient, earlier: jax.Array | None
    ) -> list[jax.Array]:
        """For a step that is waited for, one array. For another: the norms, the first of them, and the counts."""
        empty = (grad.weight == 0) & (True if grad.due is None else grad.due)
        empty |= False if earlier is None else earlier[-1] > 0
        counts = [state.steps.low, state.skipped, state.skipped_in_a_row, state.fault, empty]
        stacked = jnp.stack(counts, dtype=self.dtype)
        return [jnp.append(norms, stacked)] if earlier is None else [norms, norms[0], stacked]

    def _trace_step(
        self, scope: Scope, held: Held, array: jax.Array, earlier: jax.Array | None, pick: jax.Array, *arrays: jax.Array
    ) -> Traced:
        numbers = Numbers.of(array)
        state = self._begin(scope, held, numbers, earlier)
        state, results = self._trace_one(numbers, earlier, state, picked(arrays, pick), numbers.weights[0])
        return *self.to_keep(state), results

    def _trace_steps(self, scope: Scope, held: Held, array: jax.Array, picks: jax.Array, *arrays: jax.Array) -> Traced:
        numbers = Numbers.of(array, len(picks))
        state, one = self._begin(scope, held, numbers, None), functools.partial(self._trace_one, numbers, None)
        state, results = over_minibatches(one, state, arrays, picks, numbers.weights)
        return *self.to_keep(state), results

    def _trace_one(
        self, numbers: Numbers, earlier: jax.Array | None, state: LearnerState, arrays: Arrays, weight: jax.Array
    ) -> tuple[LearnerState, list[jax.Array]]:
        state, (*outputs, norms), grad = self.stages.step(
            state, arrays, weight, numbers.rate(state), numbers.by_rows, numbers.edited
        )
        return state, [*outputs, *self._report(state, norms, grad, earlier)]

    def _numbers(self, by_rows: bool, weights: Iterable[float], rates: Iterable[float]) -> np.ndarray:
        in_a_row = min(self.parts.progress.skipped_in_a_row, _MOST_IN_A_ROW)
        return np.array([in_a_row, by_rows, self._edited(), *weights, *rates], self.dtype)

    def step(
        self, arrays: Sequence[np.ndarray], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        numbers = self._numbers(by_rows, [weight], [self.parts.progress.rate()])
        *outputs, report = self._fetch(self._step, numbers, None, pick, *arrays)
        self._count(*report[-_COUNTS:].tolist())
        return [*outputs, report[:-_COUNTS]]

    def start_step(self, arrays: Sequence[Any], weight: float, *, by_rows: bool) -> list[jax.Array] | None:
        if self.stages.ranks.needs_watching or not isinstance(self.parts.vector, DeviceVector):
            return None
        if self.ahead == _MOST_AHEAD:
            self.settle()
        rates = np.resize(self.parts.progress.rates(self.ahead + 1, self.dtype), _MOST_AHEAD)
        numbers = self._numbers(by_rows, [weight], rates.tolist())
        earlier = self._counts if self.ahead else np.array([0, 0, numbers[0], 0, 0], self.dtype)
        # The caller may write to its arrays again before the device has read them.
        copies = [array.copy() if isinstance(array, np.ndarray) else array for array in arrays]
        *results, self._counts = self._step(numbers, earlier, None, *copies)
        self.ahead += 1
        return results

    def settle(self) -> None:
        if self.ahead:
            counts, self.ahead = np.asarray(self._counts).tolist(), 0
            self._count(*counts)

    def steps(
        self, arrays: Sequence[np.ndarray], weights: np.ndarray, picks: np.ndarray, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        numbers = self._numbers(by_rows, weights.tolist(), self.parts.progress.rates(len(picks), self.dtype).tolist())
        *outputs, reports = self._fetch(self._steps, numbers, picks, *arrays)
        applied, skipped, in_a_row, fault, _ = reports[-1, -_COUNTS:].tolist()
        self._count(applied, skipped, in_a_row, fault, float(reports[:, -1].max()))
        return [*outputs, reports[:, :-_COUNTS]]

    def _edited(self) -> bool:
        return self.compares_edits and self.parts.vector.may_be_edited()

    def _fetch(self, program: Step, *arguments: object) -> list[np.ndarray]:
        return program.fetch(*arguments)

    def _count(self, applied: float, skipped: float, in_a_row: float, fault: float, empty: float) -> None:
        self.parts.progress.advance(int(applied), int(skipped), int(in_a_row))
        if applied and self.compares_edits:
            self.parts.vector.forget_edits()
        self.raise_fault(int(fault))
        if empty:
            raise ValueError("Every rank's batch is empty, or has weight 0: there is no gradient to step by.")
