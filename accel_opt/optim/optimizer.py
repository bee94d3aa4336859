"""What the three optimizers share: options, initialization, stepping, state and closing."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import jax
import numpy as np

from accel_opt import _checks
from accel_opt.graph.computation import Pairs
from accel_opt.graph.function import Outputs, listed_outputs
from accel_opt.graph.library import Variable, is_variable
from accel_opt.graph.residency import wide_types
from accel_opt.optim import calls, strategies
from accel_opt.optim.agent_learner import AgentLearner, AsyncLearner
from accel_opt.optim.groups import GroupList, Groups, checked_groups
from accel_opt.optim.learner import Learner
from accel_opt.optim.methods import UpdateMethod, rule_maker
from accel_opt.optim.misuse import explained
from accel_opt.optim.objective import Objective
from accel_opt.optim.progress import Progress
from accel_opt.optim.rule import Rule
from accel_opt.optim.stage_times import time_stages
from accel_opt.optim.statistics import Diversity, Probe, Statistics, read_report
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy
from accel_opt.optim.trunk import Trunk
from accel_opt.optim.update import Update
from accel_opt.optim.vector import DeviceVector, HostVector, parameters_of
from accel_opt.sync import world
from accel_opt.sync.stores import Staleness

_P = ParamSpec("_P")
_R = TypeVar("_R")
_O = TypeVar("_O", bound="Optimizer")


def in_turn(method: Callable[Concatenate[_O, _P], _R]) -> Callable[Concatenate[_O, _P], _R]:
    """The method waits for any other thread that is using the optimizer or its variables, and for earlier steps."""

    @functools.wraps(method)
    def locked(self: _O, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        with self._started.lock if self._started else contextlib.nullcontext():
            if self._started:
                self._started.settle()
            return method(self, *arguments, **keywords)

    return locked


class Optimizer:
    """The options and methods that every optimizer has.

    Args:
        learning_rate: A number, a shared scalar or a schedule.
        update_method: A rule's name; an optax transformation, or a function that makes one; or
            ``method(grads, params, learning_rate, **args) -> updates``.
        update_method_args: The rule's arguments.
        groups: A list of ``ParameterGroup``, for parameters with a rate or a decay of their own, or frozen.
        grad_norm_clip: The largest L2 norm of the whole gradient, or None.
        strategy: "single", "sync", "async", or such an object. By default sync if there are several ranks.
        shared_variables: "host" keeps them true after each step; "device" leaves them there until ``pull``.
        max_nonfinite: So many NaN or infinite gradients in a row raise NonFiniteError. None: no limit.
        statistics: Whether each step also computes the norms that ``statistics()`` returns.
        compute_dtype: "bfloat16" runs the loss's matrix products and convolutions in that. Parameters stay float32.
    """

    _default_method: str

    @explained
    def __init__(
        self,
        learning_rate: Any,
        *,
        update_method: UpdateMethod | None = None,
        update_method_args: Mapping[str, Any] | None = None,
        groups: GroupList = None,
        grad_norm_clip: float | None = None,
        strategy: str | Strategy | None = None,
        shared_variables: Literal["host", "device"] = "host",
        max_nonfinite: int | None = 10,
        statistics: bool = False,
        compute_dtype: Literal["bfloat16"] | None = None,
    ) -> None:
        method = self._default_method if update_method is None else update_method
        if not isinstance(update_method_args, Iterable | None):
            raise TypeError(f"update_method_args must be a dict of the rule's arguments, not {update_method_args!r}.")
        self._groups = checked_groups(groups)
        self._rule_maker = rule_maker(method, dict(update_method_args or {}), self._groups)
        if shared_variables not in ("host", "device"):
            raise ValueError(_checks.unknown("shared_variables", shared_variables, ["host", "device"]))
        self._on_device = shared_variables == "device"
        if compute_dtype not in (None, "bfloat16"):
            raise ValueError(
                f"compute_dtype must be 'bfloat16', or None for the parameters' own, not {compute_dtype!r}."
            )
        self._bfloat16 = compute_dtype == "bfloat16"
        self._clip = None if grad_norm_clip is None else _checks.real("grad_norm_clip", grad_norm_clip, positive=True)
        self._progress = Progress(learning_rate, max_nonfinite)
        self._world = world()
        self._strategy = strategies.resolve(strategy, self._world)
        self._strategy._prepare(self._world)
        self._started: Engine | None = None
        self._closed = False
        #: A run keeps a half-done accumulation in its checkpoint, and must end with the parameters that it saved.
        self._in_a_run = False
        self._with_statistics = statistics
        self._report: np.ndarray | jax.Array | None = None
        #: Picks the extra outputs from all of a step's, and gives them the form in which they were asked for.
        self._extras: Callable[[Sequence[Any]], Any] | None = None

    def _require_uninitialized(self) -> None:
        if self._started or self._closed:
            raise RuntimeError("An optimizer is initialized once. Make another for another loss.")

    def _initialize(
        self,
        inputs: Sequence[Variable],
        own_outputs: Sequence[Variable],
        target: Any,
        givens: Pairs,
        lr_mult: Any,
        outputs: Outputs,
        updates: Pairs,
        trunk: Trunk = False,
    ) -> None:
        self._require_uninitialized()
        if is_variable(givens) or not isinstance(givens, Iterable | None):
            raise TypeError(
                f"givens must be a dict or a list of pairs, not {givens!r}. "
                "A factor for the learning rate goes by keyword: lr_mult=..."
            )
        self._world.device  # noqa: B018  (selects this rank's device before anything lands on one)
        parameters = parameters_of(target)
        self._progress.multiply_by(lr_mult)
        extras, arrange = listed_outputs(outputs)
        self._extras = None if outputs is None else lambda values: arrange(list(values[len(own_outputs) :]))
        groups = Groups(self._groups, parameters)
        objective = Objective(
            inputs, [*own_outputs, *extras], parameters, givens, updates, trunk, self._bfloat16, groups.frozen
        )
        self._progress.require_unchanged_by(objective.updates)
        update = Update(self._make_rule(objective, groups), self._clip, objective.layout, groups, self._with_statistics)
        vector = DeviceVector(parameters, self) if self._on_device else HostVector(parameters, objective.layout)
        try:
            self._started = self._strategy._start(Parts(objective, update, vector, self._progress, self._world))
        except BaseException:
            vector.release()
            raise
        self._started.worker_state.add_generators(self._own_generators())

    def _own_generators(self) -> dict[str, np.random.Generator]:
        """By name, those that a step draws from on the host."""
        return {}

    def _make_rule(self, objective: Objective, groups: Groups) -> Rule:
        return self._rule_maker(objective, groups)

    @staticmethod
    def _results(outputs: Sequence[jax.Array], norm: jax.Array) -> Any:
        """What a step returns, given the objective's outputs and the gradient's norm."""
        return outputs[0], norm

    def _with_extras(self, outputs: Sequence[Any], norm: Any) -> Any:
        results = self._results(outputs, norm)
        if self._extras is None:
            return results
        return *(results if isinstance(results, tuple) else [results]), self._extras(outputs)

    def learner(self) -> Learner:
        """This optimizer as pure functions of an explicit state. They leave it as it is, until their ``commit``."""
        if isinstance(self._strategy, strategies.Async):
            raise ValueError(
                "The async strategy has no learner: its step changes a central copy, and so is no pure function. "
                "Use the strategy 'single' or 'sync', or call optimize()."
            )
        return Learner(self._engine(), self._with_extras)

    def _agent_learner(self) -> AgentLearner:
        self._in_a_run = True
        self._engine().worker_state.leave_out_generators()
        kind = AsyncLearner if isinstance(self._strategy, strategies.Async) else AgentLearner
        return kind(self._engine(), self._with_extras)

    def _engine(self, *, even_if_closed: bool = False) -> Engine:
        if self._started is None:
            raise RuntimeError("Call initialize() on the optimizer first.")
        if self._closed and not even_if_closed:
            raise RuntimeError("The optimizer is closed.")
        return self._started

    def _step(self, arrays: Any, weight: float | None, wait: bool = True) -> Any:
        engine = self._engine()
        with engine.lock:
            return self._returned(calls.step(engine, arrays, weight, wait))

    @in_turn
    def _step_many(self, arrays: Any, weight: float | None) -> Any:
        return self._returned(calls.step_many(self._engine(), arrays, weight))

    def _returned(self, stepped: calls.Stepped) -> Any:
        self._report = stepped.norms
        return self._with_extras(stepped.outputs, stepped.norm)

    def statistics(self) -> Statistics:
        """The norms of the latest call's steps. Needs ``statistics=True``."""
        if not self._with_statistics or self._report is None:
            raise RuntimeError("Make the optimizer with statistics=True, and take a step first.")
        return read_report(np.asarray(self._report), self._engine(even_if_closed=True).parts.objective.layout)

    @functools.cached_property
    def _probe(self) -> Probe:
        parts = self._engine().parts
        return Probe(parts.objective, parts.vector)

    @in_turn
    def gradients(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Each parameter's gradient on this rank's arrays, before decay and clipping. Changes nothing."""
        return self._probe.gradients(calls.feed(self._engine(), arrays))

    @in_turn
    def gradient_diversity(self, arrays: Sequence[Any], per_example_loss: Variable) -> Diversity:
        """The diversity of the gradients of a vector of losses, on this rank's arrays. Changes nothing."""
        return self._probe.diversity(calls.feed(self._engine(), arrays), per_example_loss)

    @in_turn
    def time_stages(self, arrays: Sequence[Any], weight: float | None = None, *, repeats: int = 20) -> dict[str, float]:
        """This rank's seconds in each of the four stages of a step on the arrays, by the stage's name.

        It changes nothing. Under sync every rank makes the call, and ``all_reduce`` includes the wait for the slowest.
        """
        with wide_types():
            return time_stages(self.learner(), arrays, weight, self._progress.rate(), _checks.count("repeats", repeats))

    def _counted(self) -> Progress:
        """It waits only for steps that nobody has waited for, so another thread can watch the counts."""
        if self._started and self._started.ahead:
            with self._started.lock:
                self._started.settle()
        return self._progress

    @property
    def steps(self) -> int:
        """The number of updates applied. Schedules are functions of it.

        Under async it counts every worker's, as of this one's latest contact with the store.
        """
        return self._counted().steps

    @property
    def skipped_steps(self) -> int:
        """The number of gradients that were dropped for being NaN or infinite."""
        return self._counted().skipped

    @property
    def transport(self) -> str:
        """One line on how gradients travel between the ranks, and why that way was chosen."""
        return self._engine(even_if_closed=True).description

    @property
    def staleness(self) -> Staleness:
        """How stale this worker's pushes were. All zeros unless the strategy is async."""
        return self._engine(even_if_closed=True).staleness

    @property
    def worker(self) -> int:
        """A number for seeds that no other worker of the run has: the rank, or one from the server connected to."""
        return self._engine(even_if_closed=True).worker

    @in_turn
    def tally(self, n: int) -> int:
        """Add ``n`` to a count that all workers share, such as of environment steps, and return the total.

        Under sync every rank makes the call. It is not part of the state dict. After ``close``, ``tally(0)``
        is the final total.
        """
        n = _checks.count("n", n, least=0)
        engine = self._engine(even_if_closed=not n)
        return engine.tallied if self._closed else engine.tally(n)

    @in_turn
    def pull(self) -> None:
        """Write the parameters to the shared variables, for functions that the library compiled."""
        self._engine(even_if_closed=True).parts.vector.pull()

    @in_turn
    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters, the rule's state, the counts and all else that a step changes, by name.

        Under sync every rank makes the call, and gets the same. Under async they are the central ones.
        """
        return self._engine(even_if_closed=True).save()

    @in_turn
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` returned. With several ranks, each one calls this with the same state."""
        self._engine().load(state)

    def close(self) -> None:
        """End the strategy, and leave the final parameters in the shared variables.

        A half-done accumulation makes a last update.
        Under async this waits for every rank, and the parameters are the central ones.
        """
        self._close(orderly=True)

    def _close(self, *, orderly: bool) -> None:
        if self._closed or not (engine := self._started):
            self._closed = True
            return
        with engine.lock:
            # If an exception is on its way, that is the cause to report, and not an earlier step's fault.
            with contextlib.nullcontext() if orderly else contextlib.suppress(Exception):
                engine.settle()
            if orderly and not self._in_a_run:
                engine.finish_accumulation()
            self._closed = True
            try:
                engine.close(orderly=orderly)
            finally:
                engine.parts.vector.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(orderly=kind is None)
