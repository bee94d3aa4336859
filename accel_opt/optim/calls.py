"""A user's arrays and weights, checked, and the engine's steps on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from accel_opt import _checks
from accel_opt.optim.objective import rows_of
from accel_opt.optim.strategies.engine import Engine


class Stepped(NamedTuple):
    outputs: list[Any]
    #: The gradient's norm, and the whole vector of norms.
    norm: Any
    norms: np.ndarray | jax.Array


def feed(engine: Engine, arrays: Any, *, stacked: bool = False) -> list[Any]:
    return engine.parts.objective.computation.feed(arrays, stacked=stacked)


def _require_data(engine: Engine, weight: float) -> None:
    if not weight and not engine.takes_empty:
        raise ValueError("The batch is empty, or has weight 0: there is no gradient to step by.")


def step(engine: Engine, arrays: Any, weight: float | None, wait: bool) -> Stepped:
    arrays, by_rows = feed(engine, arrays), weight is None
    rows = rows_of(arrays)
    weight = rows if weight is None else _checks.real("weight", weight)
    if rows:
        engine.parts.objective.check(arrays)
    else:
        weight = 0
    _require_data(engine, weight)
    if not wait and (started := engine.start_step(arrays, weight, by_rows=by_rows)):
        return Stepped(started[:-2], started[-1], started[-2])
    engine.settle()
    loss, *others, norms = engine.step(arrays, weight, by_rows=by_rows)
    return Stepped([loss[()], *others], norms[0], norms)


def step_many(engine: Engine, arrays: Any, weight: float | None) -> Stepped:
    """A step for each index of the first axis, on whose length the arrays and the ranks must agree."""
    arrays = feed(engine, arrays, stacked=True)
    lengths = {len(array) for array in arrays if getattr(array, "ndim", 0)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"Every array needs the same number of steps in its first axis, not {sorted(lengths)}.")
    (count,) = lengths
    engine.agree(count, "the number of steps")
    rows = next((array.shape[1] for array in arrays if getattr(array, "ndim", 0) > 1), 1)
    each = rows if weight is None else _checks.real("weight", weight)
    run = np.arange(count, dtype=np.int32), np.full(count, each if rows else 0)
    return steps(engine, arrays, [run], by_rows=weight is None)


def steps(
    engine: Engine, arrays: list[Any], runs: Sequence[tuple[np.ndarray, np.ndarray]], *, by_rows: bool
) -> Stepped:
    """Each run has picks of one shape and their weights, and is one compiled call."""
    for picks, weights in runs:
        _require_data(engine, weights.min())
        if weights.any():
            engine.parts.objective.check(arrays, picks)
    results = [engine.steps(arrays, weights, picks, by_rows=by_rows) for picks, weights in runs]
    *outputs, norms = map(_joined, zip(*results, strict=True))
    return Stepped(outputs, norms[:, 0].copy(), norms)


def _joined(runs: Sequence[np.ndarray]) -> Any:
    """One array, or a list if the steps' values differ in shape, as those with a row for each sample may."""
    return np.concatenate(runs) if len({run.shape[1:] for run in runs}) == 1 else [row for run in runs for row in run]
