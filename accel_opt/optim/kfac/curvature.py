"""Keeps the factors and their eigendecompositions current, and the same on every rank. All of it is traced."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.residency import Container
from accel_opt.graph.rewrite import gradients
from accel_opt.optim.branching import either
from accel_opt.optim.kfac import factors
from accel_opt.optim.kfac.options import Options
from accel_opt.optim.kfac.state import State
from accel_opt.optim.objective import Objective
from accel_opt.optim.rule import Step, keep_if
from accel_opt.optim.state import Fault


def number_of(variable: Variable) -> int:
    """Its key in a scope."""
    return Container.of(variable).number


class Curvature:
    """A batch's statistics, their running average, and its decomposition."""

    def __init__(self, objective: Objective, fisher_loss: Variable, state: State, options: Options) -> None:
        self._state, self._options = state, options
        sites = [layer.site for layer in state.layers]
        self.computation = Computation(
            objective.inputs,
            [fisher_loss, *(site.input for site in sites), *gradients(fisher_loss, [site.output for site in sites])],
            givens=objective.givens,
            bound=objective.parameters,
            precision=objective.precision,
            advance_scans=True,
            derived=range(1 + len(sites), 1 + 2 * len(sites)),
        )

    def statistics(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array]
    ) -> tuple[jax.Array, Scope, jax.Array | None]:
        """The batch's factors, end to end, what the graph updates, and any fault."""
        layers = self._state.layers
        values, changes, fault = self.computation([*arrays, *self._state.layout.split(theta)], scope)
        values = [jnp.asarray(value, theta.dtype) for value in values[1:]]
        estimates = map(factors.estimate, layers, values[: len(layers)], values[len(layers) :])
        return jnp.concatenate([factor.ravel() for factor in itertools.chain(*estimates)]), changes, fault

    def absorb(self, step: Step) -> tuple[Scope, jax.Array]:
        """Take the statistics into the factors, and decompose those if that is due. Returns the scope and the fault."""
        state, options, scope = self._state, self._options, dict(step.scope)
        assert step.observed is not None
        batches, skipped, in_a_row = map(number_of, (state.batches, state.skipped, state.skipped_in_a_row))
        seen, numbers = scope[batches], list(map(number_of, state.factors))
        share = jnp.where(seen < max(options.cold_iter, 1), 1 / (seen + 1), 1 - options.rho).astype(step.theta.dtype)
        old = [scope[number] for number in numbers]
        new = [(1 - share) * a + share * b for a, b in zip(old, _shaped_like(step.observed, old), strict=True)]
        finite = _are_finite(new)
        scope |= keep_if(finite, dict(zip(numbers, new, strict=True)), scope)
        scope[batches], scope[skipped] = seen + finite, scope[skipped] + ~finite
        scope[in_a_row] = jnp.where(finite, 0, scope[in_a_row] + 1)
        due = (seen >= options.cold_iter) & (scope[number_of(state.natural_steps)] % options.kfac_update == 0)
        changed = [*state.bases, *state.spectra, state.decompositions]
        unchanged = {number: scope[number] for number in map(number_of, changed)}
        changes, fault = either(
            step.ok & finite & due, lambda: self._refresh(step, scope), lambda: (unchanged, step.fault)
        )
        return scope | changes, fault

    def _refresh(self, step: Step, scope: Scope) -> tuple[Scope, jax.Array]:
        """All take rank 0's decomposition: eigenvectors are not unique, and replicas must not drift apart."""
        state = self._state
        old = {number: scope[number] for number in map(number_of, [*state.bases, *state.spectra])}
        like = jnp.zeros(sum(value.size for value in old.values()), step.theta.dtype)
        flat, fault = step.ranks.from_rank_0(lambda: self._decomposed(scope), like, step.fault)
        changes = dict(zip(old, _shaped_like(flat, list(old.values())), strict=True))
        changes[number_of(state.decompositions)] = scope[number_of(state.decompositions)] + 1
        # Every rank reads the factors here. If only rank 0 did, XLA would compile their update differently for the
        # others, and it might round differently.
        checked = [flat, *(scope[number_of(factor)] for factor in state.factors)]
        return changes, Fault.DECOMPOSITION.where(~_are_finite(checked), fault)

    def _decomposed(self, scope: Scope) -> jax.Array:
        """The bases and then the spectra, end to end."""
        state, options = self._state, self._options
        values, bases = zip(*(jnp.linalg.eigh(scope[number_of(factor)]) for factor in state.factors), strict=True)
        damping = options.damping + options.weight_decay
        spectra = [
            factors.damped_spectrum([values[n] for n in block.factors], damping, factored=options.factored_damping)
            for block in state.blocks
        ]
        return jnp.concatenate([array.ravel() for array in (*bases, *spectra)])


def _are_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()


def _shaped_like(flat: jax.Array, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    parts = jnp.split(flat, np.cumsum([array.size for array in arrays])[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]
