"""An agent's learners, taken together. Most agents have one."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from accel_opt._count import Count
from accel_opt.graph.library import Variable
from accel_opt.optim.agent_learner import AgentLearner
from accel_opt.optim.faults import NonFiniteError
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.state import LearnerState
from accel_opt.rl.state import State, inside, nested

#: The name of the learner that acts.
ACTING = "learner"
_S = TypeVar("_S", bound=Any)


def saved_as(name: str) -> str:
    return "optimizer" if name == ACTING else f"{name}_optimizer"


class Learners:
    """Each has a name, which is that of its field in the agent's state. Leaving it as a context closes them all.

    A loss may read the others' parameters. The fault of any learner blocks all, and shows in the one that acts.
    ``counted`` names the one whose steps are the agent's updates.
    """

    def __init__(self, members: Mapping[str, tuple[Optimizer, AgentLearner]], counted: str = ACTING) -> None:
        self.optimizers = {name: optimizer for name, (optimizer, _) in members.items()}
        self._learners, self._counted = {name: learner for name, (_, learner) in members.items()}, counted
        self._closing = list(self.optimizers.values())
        for learner in self._learners.values():
            learner.others = [other for other in self._learners.values() if other is not learner]

    def __getitem__(self, name: str) -> AgentLearner:
        return self._learners[name]

    def lent(self) -> Self:
        """The same learners, which closing leaves open."""
        lent = copy.copy(self)
        lent._closing = []
        return lent

    def init(self) -> dict[str, LearnerState]:
        return {name: learner.init() for name, learner in self._learners.items()}

    def step(
        self,
        state: _S,
        name: str,
        arrays: Sequence[jax.Array],
        weight: ArrayLike,
        rate: ArrayLike,
        clip: jax.Array | None,
    ) -> tuple[_S, list[jax.Array]]:
        """One step of one learner, for traced code. The results are the loss, its other outputs and the norms."""
        before, earlier = getattr(state, name), state.learner.fault
        others = [getattr(state, other) for other in self._learners if other != name]
        # Passing the fault on also keeps the learners' sums in the same order on all ranks.
        own, results = self[name].step_beside(before._replace(fault=earlier), others, arrays, weight, rate, clip)
        if name == ACTING:
            return state._replace(learner=own), results
        acting = state.learner._replace(fault=own.fault)
        own = own._replace(fault=jnp.where(earlier == 0, own.fault, before.fault))  # So it shows where a fault began.
        return state._replace(learner=acting, **{name: own}), results

    def set_value(self, state: _S, variable: Variable, value: ArrayLike) -> _S:
        """In every learner that reads the variable. Each gets a copy, as no array can be donated twice."""
        readers = {name: learner for name, learner in self._learners.items() if learner.holds(variable)}
        return state._replace(
            **{
                name: learner.set_values(getattr(state, name), {variable: jnp.array(value)})
                for name, learner in readers.items()
            }
        )

    def counts(self, state: Any) -> tuple[Count, jax.Array]:
        """The updates, and the steps that any learner has skipped."""
        first, *others = (getattr(state, name).skipped for name in self._learners)
        return getattr(state, self._counted).steps, sum(others, first)

    def check(self, state: Any, fault: int, updates: int, skipped: int) -> None:
        """Between rounds, given the state's numbers: raise its fault, and compare the replicas if that is due."""
        if fault and len(self._learners) > 1:
            self._raise(state, fault)
        for name, learner in self._learners.items():
            own = getattr(state, name)
            learner.check(own, fault, updates, skipped and int(own.skipped))

    def _raise(self, state: Any, fault: int) -> None:
        name = next((name for name in self._learners if name != ACTING and int(getattr(state, name).fault)), ACTING)
        try:
            self[name].raise_fault(fault)
        except NonFiniteError as error:
            raise NonFiniteError(f"For the {'actor' if name == ACTING else name}: {error}") from None

    def commit(self, state: Any) -> None:
        for name, learner in self._learners.items():
            learner.commit(getattr(state, name))

    def state_dict(self) -> State:
        parts = (nested(saved_as(name), optimizer.state_dict()) for name, optimizer in self.optimizers.items())
        return {key: value for part in parts for key, value in part.items()}

    def load_state_dict(self, common: State) -> None:
        for name, optimizer in self.optimizers.items():
            if saved := inside(saved_as(name), common):  # A standalone worker has its server's.
                optimizer.load_state_dict(saved)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        stack = contextlib.ExitStack()
        for optimizer in self._closing:
            stack.push(optimizer)
        stack.__exit__(kind, error, traceback)
