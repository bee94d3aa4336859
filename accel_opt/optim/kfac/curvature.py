"""Keeps the factors and their eigendecompositions current, and the same on every rank."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Pairs, Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.lowering import Precision
from accel_opt.graph.program import Program
from accel_opt.graph.residency import Container, to_device, wide_types
from accel_opt.graph.rewrite import gradients
from accel_opt.optim.kfac import factors
from accel_opt.optim.kfac.options import Options
from accel_opt.optim.kfac.state import State
from accel_opt.optim.progress import NonFiniteError
from accel_opt.sync import World
from accel_opt.sync.allreduce import AllReduce

logger = logging.getLogger("accel_opt")


def count_in(variable: Variable) -> int:
    return int(Container.of(variable).peek())


class Curvature:
    """Three compiled functions: a batch's statistics, their running average, and its decomposition."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        fisher_loss: Variable,
        givens: Pairs,
        state: State,
        options: Options,
        patience: int | None,
    ) -> None:
        self._state, self._options, self._patience = state, options, patience
        self._dtype, self._length = state.layout.dtype, sum(size * size for size in state.sizes) + 1
        sites = [layer.site for layer in state.layers]
        self._computation = Computation(
            inputs,
            [*(site.input for site in sites), *gradients(fisher_loss, [site.output for site in sites])],
            givens=givens,
            precision=Precision(demote=self._dtype == np.float32),
            advance_scans=True,
        )
        self._statistics = Program("kfac_statistics", self._trace_statistics, [self._computation])
        self._average, self._decompose = jax.jit(self._trace_average), jax.jit(self._trace_decomposition)
        self._world: World | None = None
        self._all_reduce: AllReduce | None = None
        self._replaced: dict[Container, Any] = {}

    def join(self, world: World) -> None:
        """From here on, work with the other ranks. This is collective."""
        layers = [
            (layer.weights, layer.bias, layer.joint, layer.spatial_average, layer.view) for layer in self._state.layers
        ]
        world.require_same(f"{self._options} {layers}", name="K-FAC's options and layers")
        self._world, self._all_reduce = world, AllReduce(world, self._length, self._dtype, "K-FAC's statistics")

    def close(self) -> None:
        if self._all_reduce:
            self._all_reduce.close()

    def _trace_statistics(self, scope: Scope, _: Any, arrays: Any, weight: Any) -> tuple[Scope, Any, Any]:
        """The message is weight·factors and the weight, so that one sum yields the weighted mean."""
        layers = self._state.layers
        values = [jnp.asarray(value, self._dtype) for value in self._computation(arrays, scope)[0]]
        estimates = map(factors.estimate, layers, values[: len(layers)], values[len(layers) :])
        message = [*(weight * factor.ravel() for factor in itertools.chain(*estimates)), weight[None]]
        return {}, [], jnp.concatenate(message)  # What the graph itself updates is left to the gradient's pass.

    def _trace_average(self, old: list[Any], total: Any, share: Any) -> tuple[list[Any], Any]:
        parts = jnp.split(total[:-1] / total[-1], np.cumsum([factor.size for factor in old])[:-1])
        new = [
            (1 - share) * factor + share * part.reshape(factor.shape) for factor, part in zip(old, parts, strict=True)
        ]
        return new, _all_finite(new)

    def _trace_decomposition(self, current: list[Any]) -> tuple[list[Any], Any]:
        options = self._options
        values, bases = zip(*map(jnp.linalg.eigh, current), strict=True)
        damping = options.damping + options.weight_decay
        spectra = [
            factors.damped_spectrum([values[n] for n in block.factors], damping, factored=options.factored_damping)
            for block in self._state.blocks
        ]
        return [*bases, *spectra], _all_finite([*bases, *spectra])

    def observe(self, arrays: Sequence[Any], weight: float) -> None:
        """Take a batch into the factors, and decompose them if that is due."""
        state, options = self._state, self._options
        if weight:
            total = self._statistics(self._computation.feed(arrays), self._dtype.type(weight))
        else:  # Masked out, whatever its arrays hold.
            total = np.zeros(self._length, self._dtype)
        if self._all_reduce:
            total = self._all_reduce(np.asarray(total))
        batches = count_in(state.batches)
        share = 1 / (batches + 1) if batches < max(options.cold_iter, 1) else 1 - options.rho
        with wide_types():
            averaged, finite = self._average(self._values(state.factors), total, self._dtype.type(share))
        if not finite:
            self._note_skipped()
            return
        self._replace(state.factors, averaged)
        self._set_count(state.batches, batches + 1)
        if count_in(state.skipped_in_a_row):
            self._set_count(state.skipped_in_a_row, 0)
        if batches >= options.cold_iter and count_in(state.natural_steps) % options.kfac_update == 0:
            self._refresh()

    def _refresh(self) -> None:
        """Rank 0 alone decomposes: eigenvectors are not unique, and replicas must not drift apart."""
        state, world = self._state, self._world
        variables = [*state.bases, *state.spectra]
        results, finite = self._values(variables), False
        if world is None or world.rank == 0:
            with wide_types():
                results, finite = self._decompose(self._values(state.factors))
        if world:
            flat = np.concatenate([*(np.ravel(result) for result in results), [bool(finite)]], dtype=self._dtype)
            *parts, (finite,) = np.split(
                world.broadcast(flat, name="K-FAC's eigenvectors"), np.cumsum([result.size for result in results])
            )
            results = [to_device(part.reshape(result.shape)) for part, result in zip(parts, results, strict=True)]
        if finite:
            self._replace(variables, results)
            self._set_count(state.decompositions, count_in(state.decompositions) + 1)
        else:
            logger.warning(
                "K-FAC's factors have no finite decomposition, so the last one stays. Scale the inputs down."
            )

    def _note_skipped(self) -> None:
        state = self._state
        for counter in (state.skipped, state.skipped_in_a_row):
            self._set_count(counter, count_in(counter) + 1)

    def complain(self) -> None:
        """After a step that was applied: say so if its statistics were left out."""
        in_a_row = count_in(self._state.skipped_in_a_row)
        if in_a_row and count_in(self._state.skipped) == 1:
            logger.warning(
                "Left a batch out of K-FAC's factors: its statistics are not finite. See skipped_statistics."
            )
        if self._patience and in_a_row >= self._patience:
            raise NonFiniteError(
                f"K-FAC's statistics were NaN or infinite for {in_a_row} batches in a row, and none entered the "
                "factors. Check fisher_loss and the scale of the inputs. max_nonfinite sets this limit."
            )

    def settle(self, *, keep: bool) -> None:
        """Keep what ``observe`` did, or undo it."""
        replaced, self._replaced = self._replaced, {}
        if not keep:
            for container, value in replaced.items():
                container.put(value)

    def _values(self, variables: Sequence[Variable]) -> list[Any]:
        return [Container.of(variable).take() for variable in variables]

    def _replace(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        """The old arrays are never handed to the step, so they outlive it and can be put back."""
        for variable, value in zip(variables, values, strict=True):
            container = Container.of(variable)
            self._replaced.setdefault(container, container.take())
            container.put(value)

    def _set_count(self, counter: Variable, value: int) -> None:
        self._replace([counter], [to_device(np.int64(value))])


def _all_finite(arrays: Sequence[Any]) -> Any:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()
