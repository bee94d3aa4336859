"""An optimizer as pure functions of an explicit state."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt import _checks
from accel_opt._count import Count
from accel_opt.graph import checks, cpu, miscompiled
from accel_opt.graph.compiled import compiled
from accel_opt.graph.computation import Computation, Pairs, check_inputs
from accel_opt.graph.function import Outputs, listed_outputs
from accel_opt.graph.library import Variable, is_shared, is_stream
from accel_opt.graph.residency import Container
from accel_opt.optim.narrow import WideInputs
from accel_opt.optim.objective import rows_of
from accel_opt.optim.order import in_order
from accel_opt.optim.rate import traced_rate
from accel_opt.optim.stages import Arrays
from accel_opt.optim.state import Gradient, LearnerState, Unsent
from accel_opt.optim.strategies.engine import Engine

_Result = TypeVar("_Result")
#: From the objective's outputs and the gradient's norm to what the optimizer's own step returns.
Results = Callable[[Sequence[jax.Array], jax.Array], Any]


class Learner:
    """What ``opt.learner()`` returns. Its functions change nothing but the state that they return.

    They work within your own ``jit``, ``scan`` and ``vmap``. Called on arrays, each compiles itself. Under sync every
    rank calls ``step``, ``all_reduce``, ``update`` and ``copy_params`` in the same order.
    """

    def __init__(self, engine: Engine, results: Results) -> None:
        self._engine, self._results = engine, results
        self._objective = engine.parts.objective
        self._require_width()
        self._stages = stages = copy.copy(engine.stages)
        self._variables = stages.variables = stages.variables.copy()  # Functions add theirs to this learner alone.
        self._rate = traced_rate(engine.parts.progress.factors, self._variables)
        self._parameters = set(map(Container.of, self._objective.parameters))
        self._wide = self._wide_inputs(self._objective.computation)
        self._compiler_options = cpu.compiler_options(
            convolves=any(c.convolves for c in stages.computations), small_tensors=self._objective.layout.small_tensors
        )
        self._step, self._gradient = self._summing(self._trace_step), self.jit(self._trace_gradient)
        if stages.ranks.one_program and stages.ranks.size > 1:  # The ranks' batches may differ in shape.
            self._gradient = compiled(self._trace_gradient, compiler_options=self._compiler_options)
            self._step = functools.partial(self._in_two, self._gradient, self._summing(self._trace_after_gradient))
        self._all_reduce, self._update = self._summing(self._trace_all_reduce), self._summing(self._trace_update)
        self._copy_params = self._summing(stages.copy_params)

    def _summing(self, stage: Callable[..., _Result]) -> Callable[..., _Result]:
        return self.jit(in_order(stage) if self._stages.ranks.size > 1 else stage)

    def _wide_inputs(self, computation: Computation) -> WideInputs:
        wide = WideInputs(computation, self._parameters, self._variables)
        wide.require_shared_fit()
        return wide

    def _require_width(self) -> None:
        dtype = self._objective.layout.dtype
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(
                f"The parameters are {dtype}, and JAX is in 32 bits, where it would round them. "
                "Make them float32, or set jax_enable_x64."
            )

    def init(self) -> LearnerState:
        """Copies of all that a step or one of this learner's functions reads or changes, as it stands now."""
        self._require_width()
        with self._engine.lock:
            self._engine.settle()
            return self._copied_state()

    def _copied_state(self) -> LearnerState:
        self._wide.require_shared_fit()
        engine, progress, update = self._engine, self._engine.parts.progress, self._engine.parts.update
        counts = [
            np.int32(min(count, np.iinfo(np.int32).max)) for count in (progress.skipped, progress.skipped_in_a_row)
        ]
        norms = np.zeros(update.n_norms, engine.dtype) if update.statistics else None
        params, rule, unsent = jax.tree.map(np.asarray, engine.held())
        rule = {slot: _narrowed(value) if value.dtype == np.int64 else value for slot, value in rule.items()}
        state = LearnerState(params, rule, {}, Count.of(progress.steps), *counts, np.int32(0), Unsent(*unsent), norms)  # type: ignore[call-arg, arg-type]
        return jax.tree.map(jnp.array, state)._replace(shared=self._variables.read())

    def step(
        self,
        state: LearnerState,
        arrays: Sequence[ArrayLike],
        weight: ArrayLike | None = None,
        rate: ArrayLike | None = None,
    ) -> tuple[LearnerState, Any]:
        """One update, by the four stages in turn. The results are those of the optimizer's own step.

        ``weight`` is by default the number of rows. ``rate`` takes the place of ``learning_rate`` times ``lr_mult``.
        """
        rate = self._given_rate(rate)
        return self._wide(lambda state: self._step(state, *self._batch(arrays, weight), rate), state, arrays)

    def gradient(
        self, state: LearnerState, arrays: Sequence[ArrayLike], weight: ArrayLike | None = None
    ) -> tuple[LearnerState, Gradient, tuple[jax.Array, ...]]:
        """This rank's gradient, flat in ``grad.vector``. The outputs are the loss, DQN's priorities, and any extras."""
        return self._wide(lambda state: self._gradient(state, *self._batch(arrays, weight)), state, arrays)

    def all_reduce(self, state: LearnerState, grad: Gradient) -> tuple[LearnerState, Gradient]:
        """The weighted mean over the ranks and over accumulated calls. Sharded, it is this rank's chunk."""
        return self._all_reduce(state, self._checked(grad, self._objective.layout.size))

    def update(
        self, state: LearnerState, grad: Gradient, rate: ArrayLike | None = None
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        """Decay, clip, apply and count. Returns this rank's new values, and the gradient's norm before clipping."""
        stages = self._stages
        grad = self._checked(grad, stages.ranks.width if stages.sharded else self._objective.layout.size)
        return self._update(state, grad, self._given_rate(rate))

    def copy_params(self, state: LearnerState, chunk: jax.Array) -> LearnerState:
        """The new values into the parameters. Sharded, it gathers them from all ranks."""
        return self._copy_params(state, chunk)

    def unflatten(self, vector: jax.Array) -> list[jax.Array]:
        """A whole flat vector as one array for each parameter."""
        layout = self._objective.layout
        if np.shape(vector) != (layout.size,):
            raise ValueError(f"A whole vector has shape ({layout.size},), not {np.shape(vector)}.")
        return layout.split(vector)

    def function(
        self, inputs: Sequence[Variable], outputs: Outputs = None, updates: Pairs = None
    ) -> Callable[..., tuple[LearnerState, Any]]:
        """Another graph over the same variables, as ``state, values = f(state, *arrays)``.

        Make it before ``init`` if it has shared variables of its own, so that the state holds them from the start.
        """
        listed, arrange = listed_outputs(outputs)
        computation, variables = Computation(check_inputs(inputs), listed, updates=updates), self._variables
        wide = self._wide_inputs(computation)
        variables.add(computation)

        def trace(state: LearnerState, arrays: Arrays) -> tuple[LearnerState, Any]:
            _require_safe_jit(computation, state)
            scope = variables.scope(variables.completed(state, computation))
            results, changes, fault = computation(arrays, scope)
            if fault is not None and any(np.shape(value) != np.shape(scope[n]) for n, value in changes.items()):
                raise ValueError(
                    "An update changes a shared variable's shape, which compiled code could not undo after an index "
                    "out of range or a failed assertion. Keep the shape, or use compile_function."
                )
            state = state._replace(fault=checks.then(state.fault, fault))
            return variables.updated(state, changes), arrange(list(map(jnp.asarray, results)))

        run = compiled(trace, compiler_options=cpu.compiler_options(convolves=computation.convolves))
        return lambda state, *arrays: wide(
            lambda state: run(state, computation.feed(arrays, ambient=True)), state, arrays
        )

    def get_values(self, state: LearnerState, variables: Sequence[Variable]) -> list[jax.Array]:
        """What the state holds for these shared variables, parameters or not."""
        scope = self._variables.scope(state)
        return [scope[self._container(variable).number] for variable in variables]

    def set_values(self, state: LearnerState, values: Mapping[Variable, ArrayLike]) -> LearnerState:
        """The state with these shared variables set, for instance to the parameters of another learner."""
        changes = {}
        for (variable, value), old in zip(values.items(), self.get_values(state, list(values)), strict=True):
            if np.shape(value) != old.shape:
                raise ValueError(f"{variable} has shape {old.shape}, not {np.shape(value)}.")
            self._variables.will_write(container := self._container(variable))
            changes[container.number] = jnp.asarray(value, old.dtype)
        return self._variables.updated(state, changes)

    def reseed(self, state: LearnerState, key: jax.Array) -> LearnerState:
        """The state with the graphs' random streams derived from a JAX key."""
        return self._variables.reseeded(state, key)

    def commit(self, state: LearnerState) -> None:
        """Write the state to the shared variables and the optimizer. Then raise its fault, if it holds one."""
        if state.params.shape != (self._objective.layout.size,):
            raise ValueError(f"commit takes one state, but its vector has shape {state.params.shape}. Pick one first.")
        with self._engine.lock:
            self._engine.settle()
            self._variables.write(state.shared)
            self._engine.adopt(state)
        self._engine.raise_fault(int(state.fault))

    def jit(self, function: Callable[..., _Result], **options: Any) -> Callable[..., _Result]:
        """Like ``jax.jit``. Sums between GPUs stay on the devices only in such a function, and not in JAX's own."""
        return compiled(function, self._outermost, **options)

    def _outermost(self, function: Callable[..., _Result], **options: Any) -> Callable[..., _Result]:
        ranks = self._stages.ranks
        inner = ranks.jit(function, compiler_options=self._compiler_options, **options)

        def watched(*arguments: Any) -> _Result:
            with ranks.watching():
                results = jax.block_until_ready(inner(*arguments))
            ranks.raise_failure()
            return results

        return watched if ranks.needs_watching else inner

    def _container(self, variable: Variable) -> Container:
        if not is_shared(variable) or is_stream(variable) or not self._variables.holds(Container.of(variable)):
            raise ValueError(f"{variable} is not a shared tensor in this learner's loss, rule or functions.")
        return Container.of(variable)

    def _batch(self, arrays: Sequence[ArrayLike], weight: ArrayLike | None) -> tuple[Arrays, ArrayLike, np.bool_]:
        fed = self._objective.computation.feed(arrays, ambient=True)
        if rows_of(fed):
            self._objective.check(fed)
        by_rows = np.bool_(weight is None)
        if not isinstance(weight, jax.Array):
            weight = np.array(rows_of(fed) if weight is None else _checks.real("weight", weight), self._engine.dtype)
        if weight.ndim:
            raise ValueError(f"weight must be one number for the step, not an array of shape {weight.shape}.")
        return fed, weight, by_rows

    def _given_rate(self, rate: ArrayLike | None) -> ArrayLike | None:
        if rate is None and self._rate is None:
            raise ValueError(
                "learning_rate or lr_mult is a Python function of your own, which compiled code cannot call. "
                "Pass rate=, or take a schedule from accel_opt.schedules."
            )
        if rate is not None and np.ndim(rate):
            raise ValueError(f"rate must be one number, not an array of shape {np.shape(rate)}.")
        return rate if rate is None or isinstance(rate, jax.Array) else np.array(rate, self._engine.dtype)

    def _checked(self, grad: Gradient, length: int) -> Gradient:
        if np.shape(grad.vector) != (length,):
            raise ValueError(f"grad.vector must have shape ({length},) here, not {np.shape(grad.vector)}.")
        return grad._replace(vector=jnp.asarray(grad.vector, self._engine.dtype))

    def _own_rate(self, state: LearnerState) -> jax.Array | None:
        return self._rate(state) if self._rate else None

    def _trace_gradient(
        self, state: LearnerState, arrays: Arrays, weight: jax.Array, by_rows: jax.Array
    ) -> tuple[LearnerState, Gradient, tuple[jax.Array, ...]]:
        _require_safe_jit(self._objective.computation, state)
        weight = jnp.asarray(weight, self._engine.dtype)
        state, grad, outputs = self._stages.gradient(state, arrays, weight, self._own_rate(state), by_rows)
        return state, grad, tuple(map(jnp.asarray, outputs))

    def _trace_all_reduce(self, state: LearnerState, grad: Gradient) -> tuple[LearnerState, Gradient]:
        return self._stages.all_reduce(state, grad, edited=self._engine.compares_edits)  # Any state may be.

    def _trace_update(
        self, state: LearnerState, grad: Gradient, rate: jax.Array | None
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        return self._stages.update(
            state, grad if rate is None else grad._replace(rate=jnp.asarray(rate, grad.vector.dtype))
        )

    def _trace_after_gradient(
        self, state: LearnerState, grad: Gradient, rate: jax.Array | None
    ) -> tuple[LearnerState, jax.Array]:
        grad = grad._replace(rate=jnp.asarray(grad.rate if rate is None else rate, self._engine.dtype))
        state, norms, _ = self._stages.after_gradient(state, grad, self._engine.compares_edits)
        return state, norms[0]

    def _trace_step(self, state: LearnerState, *arguments: Any) -> tuple[LearnerState, Any]:
        return self._in_two(self._trace_gradient, self._trace_after_gradient, state, *arguments)

    def _in_two(
        self,
        gradient: Callable[..., tuple[LearnerState, Gradient, tuple[jax.Array, ...]]],
        after_gradient: Callable[..., tuple[LearnerState, jax.Array]],
        state: LearnerState,
        arrays: Arrays,
        weight: jax.Array,
        by_rows: jax.Array,
        rate: jax.Array | None,
    ) -> tuple[LearnerState, Any]:
        state, grad, outputs = gradient(state, arrays, weight, by_rows)
        state, norm = after_gradient(state, grad, rate)
        return state, self._results(outputs, norm)


def _require_safe_jit(computation: Computation, state: LearnerState) -> None:
    if computation.needs_own_jit:
        miscompiled.require_own_jit(state)


def _narrowed(count: np.ndarray) -> np.ndarray:
    """A rule's count stops at the top of its range. Long before, Adam's corrections have become 1."""
    return np.minimum(count, np.iinfo(jax.dtypes.canonicalize_dtype(count.dtype)).max)
