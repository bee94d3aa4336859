"""Looking at gradients: the norms of a step, gradients alone, and their diversity."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import checks
from accel_opt.graph.computation import Computation, Scope
from accel_opt.graph.library import T, Variable, require_variable
from accel_opt.graph.program import Program
from accel_opt.graph.rewrite import gradients
from accel_opt.optim.objective import Objective
from accel_opt.optim.vector import Layout, Vector

_MOST_LOSSES = 8


@dataclasses.dataclass(frozen=True)
class Statistics:
    """L2 norms of the gradient before clipping, and of the change that the step made.

    Each value is a scalar, or has an entry per step if the call took several. The dicts are keyed by
    "position:name".
    """

    grad_norm: np.ndarray
    step_norm: np.ndarray
    grad_norms: dict[str, np.ndarray]
    step_norms: dict[str, np.ndarray]


def read_report(report: np.ndarray, layout: Layout) -> Statistics:
    columns = np.moveaxis(report, -1, 0).copy()
    grads, steps = np.split(columns[1:], 2)
    by_key = [dict(zip(layout.keys, norms, strict=True)) for norms in (grads, steps)]
    return Statistics(columns[0], np.linalg.norm(steps, axis=0), *by_key)


@dataclasses.dataclass(frozen=True)
class Diversity:
    """D = Σ‖gᵢ‖²/‖Σgᵢ‖² over n examples, and n·D, the batch size beyond which more examples add little.

    D is infinite where the gradients cancel, and NaN where they are all 0.
    """

    whole: float
    batch_size_bound: float
    per_parameter: dict[str, float]


class Probe:
    """Computes gradients without stepping. Each function is compiled when it is first asked for."""

    def __init__(self, objective: Objective, vector: Vector) -> None:
        self._objective, self._vector = objective, vector
        self._diversity = functools.lru_cache(_MOST_LOSSES)(self._compile_diversity)

        def trace(scope: Scope, held: Any, arrays: Any) -> tuple[Scope, Any, Any]:
            vector, _, _, fault = objective.gradient(scope, held[0], arrays)
            return {}, [], (vector, fault)

        self._gradient = Program("gradients", trace, [objective.computation], reads=[vector], read_only=True)

    def gradients(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        self._objective.check(arrays)
        vector, fault = self._gradient(arrays)
        checks.require_none(fault)
        return self._objective.layout.split(np.array(vector))

    def diversity(self, arrays: Sequence[Any], losses: Variable) -> Diversity:
        if require_variable(losses, "per_example_loss").ndim != 1:
            raise ValueError(f"per_example_loss must be a vector, but {losses} has {losses.ndim} axes.")
        self._objective.check(arrays)
        *sums, fault = self._diversity(losses)(arrays)
        checks.require_none(fault)
        count, apart, together = map(np.array, sums)
        with np.errstate(divide="ignore", invalid="ignore"):
            whole, parts = float(apart.sum() / together.sum()), (apart / together).tolist()
        return Diversity(whole, int(count) * whole, dict(zip(self._objective.layout.keys, parts, strict=True)))

    def _compile_diversity(self, losses: Variable) -> Program:
        """One backward pass per example, so examples may interact and memory stays that of one gradient."""
        objective, example = self._objective, T.iscalar("example")
        computation = Computation(
            [*objective.inputs, example],
            [losses, *gradients(losses[example], objective.parameters)],
            givens=objective.givens,
            bound=objective.parameters,
            precision=objective.precision,
            derived=range(1, 1 + len(objective.parameters)),
        )

        def squares(parts: Sequence[Any]) -> Any:
            return jnp.stack([jnp.sum(part**2) for part in parts])

        def trace(scope: Scope, held: Any, arrays: Any) -> tuple[Scope, Any, Any]:
            parameters = objective.layout.split(held[0])

            def evaluate(index: Any) -> list[Any]:
                return computation([*arrays, index, *parameters], scope)[0]

            def add(total: Any, index: Any) -> Any:
                parts = evaluate(index)[1:]
                return jax.tree.map(jnp.add, total, parts), squares(parts)

            (values, *_), _, fault = computation([*arrays, np.int32(0), *parameters], scope)
            count = len(values)
            zeros = jax.tree.map(jnp.zeros_like, parameters)
            total, each = jax.lax.scan(add, zeros, jnp.arange(count, dtype=np.int32))
            return {}, [], (count, each.sum(axis=0), squares(total), fault)

        return Program("gradient_diversity", trace, [computation], reads=[self._vector], read_only=True)
