"""One process, which steps by itself."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from accel_opt.optim.strategies.engine import Engine, Parts, Strategy, require_data
from accel_opt.optim.strategies.stepping import StepEngine


@dataclasses.dataclass(frozen=True)
class Single(Strategy):
    """This process steps by itself, whatever other ranks do."""

    def _start(self, parts: Parts) -> Engine:
        return _SingleEngine(parts, parts.stages())


class _SingleEngine(StepEngine):
    def step(
        self, arrays: Sequence[np.ndarray], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        require_data(weight)
        return super().step(arrays, weight, pick)

    def steps(
        self, arrays: Sequence[np.ndarray], weights: np.ndarray, picks: np.ndarray, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        require_data(weights.min())
        return super().steps(arrays, weights, picks)
