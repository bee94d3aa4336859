"""Draws indices in proportion to weights that keep changing."""

import numpy as np

# A wide tree is a shallow one, and each level costs a few numpy calls whatever the batch size.
_FAN_OUT = 32


class SumTree:
    """Every node is summed afresh from its children, so rounding errors do not pile up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FAN_OUT
            level.reshape(-1)[indices] = below[indices].sum(axis=-1)

    def sum_again(self) -> None:
        """Call after writing to ``weights``."""
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            level.reshape(-1)[: len(below)] = below.sum(axis=-1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The index at each fraction of the cumulative weight. It never has weight 0."""
        remaining, nodes, rows = fractions * self.total, np.zeros(len(fractions), np.intp), np.arange(len(fractions))
        for level in reversed(self._levels):
            sums = level[nodes].cumsum(axis=1)
            remaining = np.minimum(remaining, np.nextafter(sums[:, -1], 0))
            children = (sums <= remaining[:, None]).sum(axis=1)
            remaining -= np.where(children > 0, sums[rows, children - 1], 0)
            nodes = nodes * _FAN_OUT + children
        return nodes
