"""The four stages of a step, and the step itself, for JAX to trace."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from accel_opt.graph import checks, cpu
from accel_opt.optim import marks
from accel_opt.optim.branching import either
from accel_opt.optim.objective import Objective, rows_of
from accel_opt.optim.rule import Step, keep_if
from accel_opt.optim.state import Fault, Gradient, LearnerState, Unsent
from accel_opt.optim.update import Update
from accel_opt.optim.variables import Variables
from accel_opt.sync.collectives import Collectives, scaled
from accel_opt.sync.collectives.local import LocalCollectives

Arrays = Sequence[jax.Array]
_Result = TypeVar("_Result")
_MOST = np.iinfo(np.int32).max
#: Beside its gradient a rank sends its weight, any fault, the rate if it is rank 0, any edit, and a mark.
NOTE_LENGTH = 4 + marks.LENGTH


class Stages:
    """Without ``ranks`` this process steps by itself. ``patience`` is the most non-finite gradients in a row."""

    def __init__(
        self,
        objective: Objective,
        update: Update,
        patience: int | None,
        ranks: Collectives | None = None,
        *,
        sharded: bool = False,
        accumulate: int = 1,
    ) -> None:
        self.objective, self.arithmetic, self.patience = objective, update, patience
        self.ranks = ranks or Collectives(objective.layout.size)
        self._alone = ranks is None or isinstance(ranks, LocalCollectives)
        self.sharded, self.accumulate = sharded, accumulate
        self.computations = [*objective.computations, *update.rule.computations]
        self.variables = Variables(objective.parameters, objective.layout, self.computations)
        self._dtype = objective.layout.dtype
        self._statistics = [self.variables.key(c.number) for c in objective.statistics] if self.ranks.size > 1 else []

    def nothing_unsent(self) -> Unsent:
        vector = np.zeros(self.objective.layout.size, self._dtype)
        unsent = Unsent(residual=vector if self.ranks.rounds else None)  # type: ignore[arg-type]
        if self.accumulate == 1:
            return unsent
        sums = {"accumulated": vector, "weight": np.zeros((), self._dtype), "calls": np.zeros((), np.int32)}
        return unsent._replace(**sums, marks=np.zeros(marks.LENGTH, self._dtype))  # type: ignore[arg-type]

    def gradient(
        self,
        state: LearnerState,
        arrays: Arrays,
        weight: jax.Array,
        rate: jax.Array | None,
        by_rows: jax.Array | bool = False,
    ) -> tuple[LearnerState, Gradient, list[jax.Array]]:
        """``by_rows`` says that the weight is the number of rows, for want of one from the user."""
        objective, rule, variables = self.objective, self.arithmetic.rule, self.variables
        scope, mark = variables.scope(state), None
        streams = {container.number for computation in self.computations for container in computation.streams}
        if not self._alone and by_rows is not False:
            mark = jnp.where(by_rows & bool(rows_of(arrays)), marks.of_shapes(arrays, self._dtype), 0)
        if not rows_of(arrays):  # It has the form of any other gradient, so that all ranks can go on in one program.
            observed = jnp.zeros(rule.observed_size, self._dtype) if rule.observed_size else None
            numbers = [container.number for container in objective.computation.writes]
            held = {variables.key(n): scope[n] for n in numbers if n not in streams}
            grad = Gradient(jnp.zeros_like(state.params), jnp.zeros_like(weight), rate, held, observed, mark=mark)
            return state, grad, objective.outputs_of_nothing()
        arrays = self.ranks.split(arrays)
        with rule.precision():
            vector, outputs, changes, fault = objective.gradient(scope, state.params, arrays)
            observed, others, unobserved = rule.observe(scope, state.params, arrays, outputs[0])
        outputs, changes = self.ranks.join((outputs, changes))
        state = state._replace(fault=checks.then(state.fault, checks.first([fault, unobserved])))
        drawn = {n: key for n, key in (others | changes).items() if n in streams}  # They move on regardless.
        held = {variables.key(n): keep_if(weight > 0, changes[n], scope[n]) for n in changes if n not in streams}
        return variables.updated(state, drawn), Gradient(vector, weight, rate, held, observed, mark=mark), outputs

    def all_reduce(
        self, state: LearnerState, grad: Gradient, edited: jax.Array | bool = False
    ) -> tuple[LearnerState, Gradient]:
        """``edited`` says that something other than a step may have changed this rank's parameters."""
        if self._alone:
            return state, grad
        if self.accumulate == 1:
            fault, grad = self._mean(state, grad, grad.weight, edited)
            return state._replace(fault=fault), grad
        unsent = state.unsent
        assert unsent.accumulated is not None and unsent.weight is not None and unsent.calls is not None
        assert unsent.marks is not None
        due, added = unsent.calls + 1 >= self.accumulate, jnp.where(state.fault == 0, grad.weight, 0)
        total = jnp.where(unsent.weight > 0, unsent.accumulated, 0) + scaled(grad.vector, added)
        mark = unsent.marks if grad.mark is None else unsent.marks + jnp.where(added > 0, grad.mark, 0)
        own = self.arithmetic.norms(jnp.where(grad.weight > 0, grad.vector, 0)).values
        grad = grad._replace(vector=total, weight=unsent.weight + added, due=due, own_norms=own, mark=mark)
        nothing = jnp.zeros(self.ranks.width if self.sharded else len(total), self._dtype)
        fault, mean = either(
            due,
            lambda: self._mean(state, grad, (grad.weight > 0).astype(self._dtype), edited),
            lambda: (state.fault, grad._replace(vector=nothing, residual=unsent.residual)),
        )
        weight, calls = jnp.where(due, 0, grad.weight), jnp.where(due, 0, unsent.calls + 1)
        # After a fault the earlier gradients stay. Only a call that is due tells the other ranks, so the rest count.
        undone = (fault != 0) & (due | (self.ranks.size == 1))
        following = Unsent(
            accumulated=jnp.where(undone, unsent.accumulated, total),
            weight=jnp.where(undone, unsent.weight, weight),
            calls=jnp.where(undone, unsent.calls, calls),
            residual=unsent.residual,
            marks=jnp.where(due, 0, mark),
        )
        return state._replace(fault=fault, unsent=following), mean

    def _mean(
        self, state: LearnerState, grad: Gradient, scale: jax.Array, edited: jax.Array | bool
    ) -> tuple[jax.Array, Gradient]:
        ranks = self.ranks
        rate = 0 if grad.rate is None else jnp.where(ranks.rank() == 0, grad.rate, 0)
        note = jnp.stack([grad.weight, state.fault != 0, rate, edited], dtype=self._dtype)
        note = jnp.append(note, np.zeros(marks.LENGTH, self._dtype) if grad.mark is None else grad.mark)
        mean = ranks.mean(grad.vector, scale, note, state.unsent.residual, state.fault, scatter=self.sharded)
        fault, observed = mean.fault, grad.observed
        if observed is not None:
            observed, fault = ranks.total(scaled(observed, grad.weight), fault)
            observed /= mean.note[0]
        changes, fault = self._pooled(grad, fault)
        if self.sharded and edited is not False:
            compare, asked = functools.partial(self._compare, state.params), mean.note[3] > 0
            # A GPU would wait longer for the condition than for the comparison.
            fault = jax.lax.cond(asked, compare, lambda fault: fault, fault) if cpu.in_use() else compare(fault)
        fault = Fault.OTHER_RANK.where(mean.note[1] > 0, fault)
        return Fault.WEIGHT.where(marks.differ(mean.note[4:]), fault), grad._replace(
            vector=mean.vector,
            weight=mean.note[0],
            rate=None if grad.rate is None else mean.note[2],
            observed=observed,
            residual=mean.residual,
            changes=changes,
        )

    def _pooled(self, grad: Gradient, fault: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        """The loss's changes, with the ranks' weighted mean for each running statistic."""
        if not self._statistics:
            return grad.changes, fault
        own = {key: grad.changes[key] for key in self._statistics}
        flat, unflatten = ravel_pytree(own)
        total, fault = self.ranks.total(scaled(jnp.append(flat, 1), grad.weight), fault)
        return grad.changes | keep_if(total[-1] > 0, unflatten((total[:-1] / total[-1]).astype(flat.dtype)), own), fault

    def _compare(self, params: jax.Array, fault: jax.Array) -> jax.Array:
        """A sharded update would keep one rank's edit in that rank's chunk alone, and leave no trace of it."""
        total, fault = self.ranks.total(marks.of_values(params), fault)
        return Fault.REPLICAS.where(marks.differ(total), fault)

    def update(self, state: LearnerState, grad: Gradient) -> tuple[LearnerState, jax.Array, jax.Array]:
        theta, start = self.ranks.own_chunk(state.params) if self.sharded else (state.params, None)
        apply = functools.partial(self._apply, state, grad, theta, start)
        if grad.own_norms is None or grad.due is None:
            state, chunk, norms = apply()
        else:
            own = jnp.pad(grad.own_norms, (0, self.arithmetic.n_norms - len(grad.own_norms)))
            state, chunk, norms = either(grad.due, apply, lambda: (state, theta, own))
        state = self.with_side_effects(state, grad, norms[0])
        return state._replace(norms=norms if self.arithmetic.statistics else None), chunk, norms[0]

    def with_side_effects(self, state: LearnerState, grad: Gradient, norm: jax.Array) -> LearnerState:
        """Let what the loss itself updates count, if the step is good."""
        changes = keep_if(jnp.isfinite(norm) & (state.fault == 0), grad.changes, state.shared)
        return state._replace(shared=state.shared | changes)

    def _apply(
        self, state: LearnerState, grad: Gradient, theta: jax.Array, start: int | jax.Array | None
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        update, rate = self.arithmetic, grad.rate
        assert rate is not None
        measured, fault = update.measure(grad.vector, theta, start, self._total, state.fault)
        norms = measured.values
        fault = measured.fault_after(Fault.RATE.where(~jnp.isfinite(rate), fault))
        scope, layout = self.variables.scope(state), self.objective.layout
        followed, fault = self.objective.follow(scope, state.params, fault)
        counts, finite = (grad.weight > 0) & (fault == 0), jnp.isfinite(norms[0])
        ok, skipped = counts & finite, counts & ~finite
        treatment = update.treatment(theta, start)
        with update.rule.precision():
            step = Step(
                theta, grad.vector, rate, state.rule, scope, grad.observed, ok, self.ranks, fault, layout, treatment
            )
            chunk, rule_state, changes, fault = update.apply(step, measured._replace(clip=grad.clip), start)
        if not update.rule.elementwise:
            ok &= fault == 0
        changes = changes | keep_if(ok, followed, scope)
        if update.statistics:
            moved, fault = self._total(update.squares(chunk - theta, start)[1:], fault)
            norms = jnp.append(norms, jnp.sqrt(moved))
        in_a_row = jnp.where(ok, 0, _plus(state.skipped_in_a_row, skipped))
        if self.patience:
            fault = Fault.GRADIENT.where(skipped & (in_a_row >= min(self.patience, _MOST)), fault)
        unsent = state.unsent
        if grad.residual is not None:
            unsent = unsent._replace(residual=keep_if(ok, grad.residual, unsent.residual))
        state = self.variables.updated(state, changes)._replace(
            rule=rule_state,
            steps=state.steps.plus(ok),
            skipped=_plus(state.skipped, skipped),
            skipped_in_a_row=in_a_row,
            fault=fault,
            unsent=unsent,
        )
        return state, chunk, norms

    def _total(self, squares: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.sharded:
            return self.ranks.total(squares, fault)
        if self.ranks.may_round_apart:  # A norm that differs in its last bit would clip differently.
            return self.ranks.total(jnp.where(self.ranks.rank() == 0, squares, 0), fault)
        return squares, fault

    def copy_params(self, state: LearnerState, chunk: jax.Array) -> LearnerState:
        if not self.sharded:
            return state._replace(params=chunk)

        def gather() -> tuple[jax.Array, jax.Array]:
            return self.ranks.all_gather(chunk, state.params, state.fault)

        calls = state.unsent.calls
        params, fault = gather() if calls is None else either(calls > 0, lambda: (state.params, state.fault), gather)
        return state._replace(params=params, fault=fault)

    def step(
        self,
        state: LearnerState,
        arrays: Arrays,
        weight: jax.Array,
        rate: jax.Array,
        by_rows: jax.Array | bool = False,
        edited: jax.Array | bool = False,
        clip: jax.Array | None = None,
    ) -> tuple[LearnerState, list[jax.Array], Gradient]:
        """The results are the objective's outputs, and then the vector of norms."""
        state, grad, outputs = self.gradient(state, arrays, weight, rate, by_rows)
        state, norms, grad = self.after_gradient(state, grad._replace(clip=clip), edited)
        return state, [*outputs, norms], grad

    def after_gradient(
        self, state: LearnerState, grad: Gradient, edited: jax.Array | bool
    ) -> tuple[LearnerState, jax.Array, Gradient]:
        """The other three stages, whose shapes do not depend on the batch. It also returns the vector of norms."""
        state, grad = self.all_reduce(state, grad, edited)
        state, chunk, norm = self.update(state, grad)
        return self.copy_params(state, chunk), norm[None] if state.norms is None else state.norms, grad


def over_minibatches(
    step: Callable[[LearnerState, Arrays, jax.Array], tuple[LearnerState, _Result]],
    state: LearnerState,
    arrays: Arrays,
    picks: jax.Array | None,
    weights: jax.Array,
) -> tuple[LearnerState, _Result]:
    """A step on ``array[pick]`` for each pick and weight, with the results stacked. Scalars go to every step."""

    def one(state: LearnerState, item: tuple[jax.Array | None, jax.Array]) -> tuple[LearnerState, _Result]:
        return step(state, picked(arrays, item[0]), item[1])

    return jax.lax.scan(one, state, (picks, weights))


def picked(arrays: Arrays, pick: jax.Array | None) -> Arrays:
    def take(array: jax.Array) -> jax.Array:
        return jnp.asarray(array).at[pick].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return arrays if pick is None else jax.tree.map(lambda array: take(array) if array.ndim else array, list(arrays))


def _plus(count: jax.Array, one: jax.Array) -> jax.Array:
    """It stops at the top of its range."""
    return count + (one & (count < _MOST))
