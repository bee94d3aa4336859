"""What every strategy provides: an engine that takes steps."""

import abc
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from accel_opt._count import Count
from accel_opt.graph import locks
from accel_opt.graph.computation import Scope
from accel_opt.graph.library import is_shared, is_variable
from accel_opt.graph.program import Program
from accel_opt.graph.residency import Container, DeviceState, locks_of, refilled, to_device, wide_types
from accel_opt.graph.staging import StagedProgram
from accel_opt.graph.walk import roots
from accel_opt.optim import state_dict
from accel_opt.optim.faults import error_for
from accel_opt.optim.objective import Objective
from accel_opt.optim.progress import Progress
from accel_opt.optim.rule import RuleState
from accel_opt.optim.stages import Stages
from accel_opt.optim.state import LearnerState, Unsent
from accel_opt.optim.update import Update
from accel_opt.optim.vector import DeviceVector, Joined, Vector
from accel_opt.optim.worker_state import WorkerState
from accel_opt.sync import World
from accel_opt.sync.collectives import Collectives
from accel_opt.sync.stores import Staleness

logger = logging.getLogger("accel_opt")

#: The vector, the rule's state, and the fields of ``Unsent``. To make a named tuple of a program's results JAX would
#: run Python code, in which Ctrl-C could raise and lose them.
Held: TypeAlias = tuple[Any, RuleState, tuple[Any, ...]]
#: What the body of a step's program returns.
Traced: TypeAlias = tuple[Scope, Sequence[Any], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Parts:
    """The pieces of an initialized optimizer."""

    objective: Objective
    update: Update
    vector: Vector
    progress: Progress
    world: World

    def stages(self, ranks: Collectives | None = None, *, sharded: bool = False, accumulate: int = 1) -> Stages:
        return Stages(
            self.objective, self.update, self.progress.patience, ranks, sharded=sharded, accumulate=accumulate
        )

    def program(self, name: str, body: Any, computations: Any = (), **holders: Any) -> Program:
        return Program(name, body, computations, settle=isinstance(self.vector, DeviceVector), **holders)

    def staged(self, name: str, body: Any, computations: Any = (), **holders: Any) -> StagedProgram:
        settle, small = isinstance(self.vector, DeviceVector), self.objective.layout.small_tensors
        return StagedProgram(name, body, computations, settle=settle, small_tensors=small, **holders)


class Engine(abc.ABC):
    """Holds a learner's state where ``optimize`` needs it: in the shared variables, on the device and in the counts.

    A step's results are the objective's outputs and then the update's norms, as numpy arrays.
    """

    #: How gradients travel, for people.
    description = "none: this process steps by itself"
    #: Whether a batch may be empty, since others may fill the update.
    takes_empty = False
    #: Whether the ranks compare their parameters before an update, if one of them may have changed its own.
    compares_edits = False
    #: The number of steps that nobody has waited for.
    ahead = 0

    def __init__(self, parts: Parts, stages: Stages) -> None:
        self.parts, self.stages = parts, stages
        self.dtype = parts.objective.layout.dtype
        rule = parts.update.rule
        self.rule_state = DeviceState(
            {
                slot: to_device(self._own_chunk(Joined([value], self.dtype))[:] if rule.is_vector(value) else value)
                for slot, value in rule.first_state(parts.objective.layout, parts.vector.peek()).items()
            }
        )
        self.worker_state = WorkerState(stages)
        variables = [*parts.objective.parameters, *roots(list(filter(is_variable, parts.progress.factors)))]
        containers = [*map(Container.of, filter(is_shared, variables)), *stages.variables.containers.values()]
        #: Whoever steps, or reads or writes the state, holds it.
        self.lock = locks.together(locks_of(containers))
        self.unsent = DeviceState(jax.tree.map(to_device, tuple(stages.nothing_unsent())))
        self.worker, self.staleness, self.tallied = parts.world.rank, Staleness(), 0

    def _own_chunk(self, vector: Joined) -> Joined:
        """What this rank keeps of a vector of the rule's state."""
        return vector

    @property
    def _number(self) -> int:
        """This worker's in a state dict."""
        return 0

    def held(self) -> Held:
        return self.parts.vector.peek(), self.rule_state.value, self.unsent.value

    def state_in(self, scope: Scope, held: Held, in_a_row: jax.Array | int = 0) -> LearnerState:
        """Within a program: the state, with counts that begin at this call."""
        (theta, rule, unsent), update, zero = held, self.parts.update, jnp.int32(0)
        shared = {key: scope[c.number] for key, c in self.stages.variables.containers.items() if c.number in scope}
        norms = jnp.zeros(update.n_norms, self.dtype) if update.statistics else None
        return LearnerState(
            theta, rule, shared, Count(zero, zero), zero, jnp.int32(in_a_row), zero, Unsent(*unsent), norms
        )

    def to_keep(self, state: LearnerState) -> tuple[Scope, Held]:
        """Undoes ``state_in``."""
        return self.stages.variables.written(state), (state.params, state.rule, tuple(state.unsent))

    def adopt(self, state: LearnerState) -> None:
        """Take copies of a learner's vector, rule state and counts."""
        self.parts.vector.assign(np.asarray(state.params))
        dtypes = jax.tree.map(lambda array: array.dtype, self.held()[1:])
        rule, unsent = jax.tree.map(
            lambda x, dtype: to_device(np.asarray(x, dtype)), (state.rule, tuple(state.unsent)), dtypes
        )
        self.rule_state.put(rule)
        self.unsent.put(unsent)
        progress = self.parts.progress
        steps, skipped = int(state.steps) - progress.steps, int(state.skipped) - progress.skipped
        progress.advance(steps, skipped, int(state.skipped_in_a_row))

    def raise_fault(self, fault: int) -> None:
        self.parts.update.rule.warn()
        if fault:
            self.stages.ranks.raise_failure()
            raise error_for(fault, self.parts.progress.patience)

    def check_replicas(self, vector: Callable[[], jax.Array | np.ndarray], steps: int) -> None:
        """After so many updates: if that is due, raise unless all who step together hold the same vector."""

    @abc.abstractmethod
    def step(
        self, arrays: Sequence[Any], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        """One step on ``array[pick]`` of each array, or on all of it. ``by_rows``: the user gave no weight."""

    def start_step(self, arrays: Sequence[Any], weight: float, *, by_rows: bool) -> list[jax.Array] | None:
        """A step that nobody waits for until ``settle``; or None, and no step, if this engine has to wait for each.

        The results are those of ``step``, on the device, and then the gradient's norm.
        """
        return None

    def settle(self) -> None:
        """Wait for the steps that have been started, count them, and raise their fault."""

    def steps(
        self, arrays: Sequence[Any], weights: np.ndarray, picks: np.ndarray, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        """A step for each of ``picks``, with the results stacked. The arrays go to the device once."""
        if len(picks) > 1:
            with wide_types():
                arrays = jax.device_put(list(arrays))
        pairs = zip(weights, picks, strict=True)
        results = [self.step(arrays, weight, np.asarray(pick), by_rows=by_rows) for weight, pick in pairs]
        return [np.stack(column) for column in zip(*results, strict=True)]

    def agree(self, value: object, name: str) -> None:
        """Raise on every rank if the strategy needs ``value`` to be the same on all, and it is not."""

    def of_all(self, count: int, name: str) -> list[int]:
        """The count of each rank that steps together with this one."""
        return [count]

    def have_data(self, weights: np.ndarray) -> np.ndarray:
        """For each of some steps, whether it has any weight on the ranks that take it together."""
        return weights > 0

    def tally(self, amount: int) -> int:
        """Add to the count that those who train together keep."""
        self.tallied += amount
        return self.tallied

    def save(self) -> state_dict.StateDict:
        return state_dict.with_workers(self.pack(), self._workers())

    def _workers(self) -> dict[int, state_dict.StateDict]:
        return {self._number: self.worker_state.read()}

    def pack(self) -> state_dict.StateDict:
        parts = self.parts
        return state_dict.pack(parts.objective.layout, parts.update.rule, parts.progress, *self.read())

    def read(self) -> tuple[np.ndarray, RuleState]:
        """The vector and the rule's state, as they are until the next step."""
        return np.asarray(self.parts.vector.peek()), jax.tree.map(np.asarray, self.rule_state.value)

    def load(self, state: Mapping[str, ArrayLike]) -> None:
        """Every check comes before the first change."""
        layout = self.parts.objective.layout
        loaded = state_dict.unpack(state, layout, self.parts.update.rule, self.rule_state.value)
        unsent = state_dict.unsent_in(state, layout)
        own = self.worker_state.chosen(loaded.workers, self._number)
        if self.stages.accumulate == 1:
            state_dict.require_no_accumulation(state)
        for name, count in loaded.counters.items():
            setattr(self.parts.progress, name, count)
        for variable, value in loaded.variables.items():
            variable.set_value(value.astype(variable.dtype))
        self.worker_state.write(own)
        self.write(loaded)
        self.write_unsent(unsent)

    def write(self, loaded: state_dict.Unpacked) -> None:
        self.parts.vector.assign(loaded.params)
        self._write_rule_state(loaded)

    def _write_rule_state(self, loaded: state_dict.Unpacked) -> None:
        held = self.rule_state.value
        vectors = {slot: refilled(held[slot], self._own_chunk(vector)) for slot, vector in loaded.vectors.items()}
        self.rule_state.put(vectors | jax.tree.map(to_device, loaded.others))

    def write_unsent(self, unsent: state_dict.StateDict) -> None:
        """Restore what sync ranks had yet to pass on."""

    def finish_accumulation(self) -> None:
        """Make a last update of the gradients that wait for one."""

    def close(self, *, orderly: bool) -> None:
        """Free what the strategy holds. Unless ``orderly``, an exception is on its way: wait for nobody."""


class Strategy(abc.ABC):
    """The options of a strategy. One such object can serve several optimizers."""

    def _prepare(self, world: World) -> None:
        """What must happen before JAX starts."""

    @abc.abstractmethod
    def _start(self, parts: Parts) -> Engine: ...


def trace_copy(scope: Scope, held: Any, theta: Any) -> tuple[Scope, Any, Any]:
    """The body of ``copy_params``."""
    return {}, [jnp.copy(theta)], ()
