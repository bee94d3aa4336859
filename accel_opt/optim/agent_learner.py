"""The learner as the built-in agents use it, under every strategy."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt._count import Count
from accel_opt.graph.computation import Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.residency import Container
from accel_opt.optim.learner import Learner, Results
from accel_opt.optim.stages import Arrays, over_minibatches
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Engine
from accel_opt.optim.strategies.workers import Worker
from accel_opt.sync.stores import Reply

_Result = TypeVar("_Result")


class AgentLearner(Learner):
    #: Whether ``steps`` can be traced.
    traceable = True

    def __init__(self, engine: Engine, results: Results) -> None:
        super().__init__(engine, results)
        #: The agent's other learners. They step within this one's programs, and lend its loss their parameters.
        self.others: list[AgentLearner] = []
        #: This one's number among the ranks that step together.
        self.rank = engine.parts.world.rank if engine.stages.ranks.size > 1 else 0
        #: For a function that holds no collective, and so need not come from ``jit``.
        self.compiler_options = self._compiler_options
        #: ``jit`` for a function that is never called within a trace.
        self.outermost = self._outermost
        #: Within a function from ``jit``, it divides arrays among this process's devices.
        self.split = engine.stages.ranks.split
        self._steps = self.jit(self._trace_steps, donate_argnums=0)

    def _outermost(self, function: Callable[..., _Result], **options: Any) -> Callable[..., _Result]:
        own = super()._outermost(function, **options)
        if not self._stages.ranks.needs_watching:
            return own

        def watched(*arguments: Any) -> _Result:
            with contextlib.ExitStack() as stack:
                for other in self.others:
                    stack.enter_context(other._stages.ranks.watching())
                results = own(*arguments)
            for other in self.others:
                other._stages.ranks.raise_failure()
            return results

        return watched

    def holds(self, variable: Variable) -> bool:
        return self._variables.holds(Container.of(variable))

    def init(self) -> LearnerState:
        """Without the others' parameters, which have one place in an agent's state."""
        state, lent = super().init(), {container for other in self.others for container in other._parameters}
        containers = self._variables.containers
        return state._replace(shared={key: x for key, x in state.shared.items() if containers[key] not in lent})

    def step_beside(
        self,
        state: LearnerState,
        others: Sequence[LearnerState],
        arrays: Arrays,
        weight: ArrayLike,
        rate: ArrayLike,
        clip: jax.Array | None = None,
    ) -> tuple[LearnerState, list[jax.Array]]:
        """One step, given the states of ``others``. It is for traced code, and has the results of ``steps``."""
        theirs: Scope = {}
        for other, own in zip(self.others, others, strict=True):
            theirs |= other._variables.scope(own)
        lent = {key: theirs[c.number] for key, c in self._variables.containers.items() if key not in state.shared}
        weight, rate = (jnp.asarray(number, self._engine.dtype) for number in (weight, rate))
        stepped, results, _ = self._stages.step(
            state._replace(shared=state.shared | lent), arrays, weight, rate, clip=clip
        )
        return stepped._replace(shared={key: stepped.shared[key] for key in state.shared}), results

    def steps(
        self,
        state: LearnerState,
        arrays: Sequence[ArrayLike],
        picks: ArrayLike | None,
        weights: ArrayLike,
        rate: ArrayLike,
        clip: jax.Array | None = None,
    ) -> tuple[LearnerState, list[jax.Array]]:
        """A step for each weight, on ``array[pick]`` or without picks on all rows. ``state`` is used up.

        ``clip`` is the optimizer's ``grad_norm_clip`` as a traced value, for a program that serves several of those.
        The results are stacked: the objective's outputs, and then the vector of norms.
        """
        return self._steps(state, list(arrays), picks, weights, rate, clip)

    def _trace_steps(
        self,
        state: LearnerState,
        arrays: Arrays,
        picks: jax.Array | None,
        weights: jax.Array,
        rate: jax.Array,
        clip: jax.Array | None,
    ) -> tuple[LearnerState, list[jax.Array]]:
        def step(state: LearnerState, arrays: Arrays, weight: jax.Array) -> tuple[LearnerState, list[jax.Array]]:
            return self._stages.step(state, arrays, weight, rate, clip=clip)[:2]

        return over_minibatches(step, state, arrays, picks, jnp.asarray(weights))

    def gather(self, state: LearnerState, values: jax.Array) -> tuple[LearnerState, jax.Array]:
        """The values of all ranks that step together, along a new first axis. It is for traced code."""
        values, fault = self._stages.ranks.gather(values, state.fault)
        return state._replace(fault=fault), values

    def check(self, state: LearnerState, fault: int, steps: int, skipped: int) -> None:
        """Between rounds, given the state's numbers: raise its fault, and compare the replicas if that is due."""
        self._engine.parts.progress.note_skipped(skipped, steps)
        if fault:
            self.raise_fault(fault)
        self._engine.check_replicas(lambda: state.params, steps)

    def raise_fault(self, fault: int) -> None:
        self._engine.raise_fault(fault)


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
        clip: jax.Array | None = None,
    ) -> tuple[LearnerState, list[jax.Array]]:
        engine, progress, weights = self._engine, self._engine.parts.progress, np.asarray(weights)
        for key, container in self._variables.containers.items():
            if state.shared[key] is not self._given.get(key) and container not in self._objective.computation.streams:
                self._given[key] = state.shared[key]
                if container in self._objective.reads:
                    container.value = np.array(state.shared[key])
        progress.fix(float(np.asarray(rate)))
        if picks is None:
            results = [result[None] for result in engine.step(list(arrays), weights.item())]
        else:
            taken = weights > 0  # A minibatch of padding alone is no step, and repeats the results of another.
            stacked = engine.steps(arrays, weights[taken], np.asarray(picks)[taken])
            results = [result[taken.cumsum() - 1] for result in stacked]
        counts = {"steps": Count.of(progress.steps), "skipped": np.int32(progress.skipped)}
        updated = {self._variables.key(c.number): jnp.array(c.value) for c in self._objective.writes}
        self._given |= updated
        state = state._replace(shared=state.shared | updated)
        return state._replace(params=np.array(engine.parts.vector.peek()), **counts), results  # type: ignore[arg-type, return-value]

    def commit(self, state: LearnerState) -> None:
        self._variables.write(state.shared)
