"""The learner as the built-in agents use it, under every strategy."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt._count import Count
from accel_opt.optim.learner import Learner, Results
from accel_opt.optim.stages import Arrays, over_minibatches
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Engine
from accel_opt.optim.strategies.workers import Worker
from accel_opt.sync.stores import Reply


class AgentLearner(Learner):
    #: Whether ``steps`` can be traced.
    traceable = True

    def __init__(self, engine: Engine, results: Results) -> None:
        super().__init__(engine, results)
        #: This one's number among the ranks that step together.
        self.rank = engine.parts.world.rank if engine.stages.ranks.size > 1 else 0
        #: For a function that holds no collective, and so need not come from ``jit``.
        self.compiler_options = self._compiler_options
        #: ``jit`` for a function that is never called within a trace.
        self.outermost = self._outermost
        #: Within a function from ``jit``, it divides arrays among this process's devices.
        self.split = engine.stages.ranks.split
        self._steps = self.jit(self._trace_steps, donate_argnums=0)

    def steps(
        self,
        state: LearnerState,
        arrays: Sequence[ArrayLike],
        picks: ArrayLike | None,
        weights: ArrayLike,
        rate: ArrayLike,
    ) -> tuple[LearnerState, list[jax.Array]]:
        """A step for each weight, on ``array[pick]`` or without picks on all rows. ``state`` is used up.

        The results are stacked: the objective's outputs, and then the vector of norms.
        """
        return self._steps(state, list(arrays), picks, weights, rate)

    def _trace_steps(
        self, state: LearnerState, arrays: Arrays, picks: jax.Array | None, weights: jax.Array, rate: jax.Array
    ) -> tuple[LearnerState, list[jax.Array]]:
        def step(state: LearnerState, arrays: Arrays, weight: jax.Array) -> tuple[LearnerState, list[jax.Array]]:
            return self._stages.step(state, arrays, weight, rate)[:2]

        return over_minibatches(step, state, arrays, picks, jnp.asarray(weights))

    def gather(self, state: LearnerState, values: jax.Array) -> tuple[LearnerState, jax.Array]:
        """The values of all ranks that step together, along a new first axis. It is for traced code."""
        values, fault = self._stages.ranks.gather(values, state.fault)
        return state._replace(fault=fault), values

    def check(self, state: LearnerState, fault: int, steps: int, skipped: int) -> None:
        """Between rounds, given the state's numbers: raise its fault, and compare the replicas if that is due."""
        self._engine.parts.progress.note_skipped(skipped, steps)
        if fault:
            self._engine.raise_fault(fault)
        self._engine.check_replicas(lambda: state.params, steps)


class AsyncLearner(AgentLearner):
    """Its steps go to the store, through the optimizer's own engine. The state is a copy of that engine's."""

    traceable = False
    _engine: Worker

    def __init__(self, engine: Engine, results: Results) -> None:
        super().__init__(engine, results)
        #: The values of the loss's other variables, such as a target net, that the engine has been given.
        self._given: dict[str, jax.Array] = {}

    def report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        return self._engine.report(amount, entry, take)

    def flush(self) -> None:
        self._engine.flush()

    def steps(
        self,
        state: LearnerState,
        arrays: Sequence[ArrayLike],
        picks: ArrayLike | None,
        weights: ArrayLike,
        rate: ArrayLike,
    ) -> tuple[LearnerState, list[jax.Array]]:
        engine, progress, weights = self._engine, self._engine.parts.progress, np.asarray(weights)
        for key, container in self._variables.containers.items():
            if state.shared[key] is not self._given.get(key) and container not in self._objective.computation.streams:
                self._given[key] = state.shared[key]
                if container in self._objective.computation.reads:
                    container.value = np.array(state.shared[key])
        progress.fix(float(np.asarray(rate)))
        if picks is None:
            results = [result[None] for result in engine.step(list(arrays), weights.item())]
        else:
            taken = weights > 0  # A minibatch of padding alone is no step, and repeats the results of another.
            stacked = engine.steps(arrays, weights[taken], np.asarray(picks)[taken])
            results = [result[taken.cumsum() - 1] for result in stacked]
        counts = {"steps": Count.of(progress.steps), "skipped": np.int32(progress.skipped)}
        return state._replace(params=np.array(engine.parts.vector.peek()), **counts), results  # type: ignore[arg-type, return-value]

    def commit(self, state: LearnerState) -> None:
        self._variables.write(state.shared)
