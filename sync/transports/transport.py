"""What every transport through host memory provides."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

# XLA on CPU reads a host array in place only if it starts on such a boundary.
ALIGNMENT = 64
# Up to so many bytes from all ranks together, each rank sums everything itself, which saves a round of waiting.
SMALL = 2**18


def aligned_zeros(length: int, dtype: Any) -> np.ndarray:
    size = length * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype)


def chunks(length: int, count: int) -> list[slice]:
    """``count`` adjoining spans of one width. The last ones are shorter, or empty, if that does not divide."""
    width = -(-length // count)
    return [slice(min(n * width, length), min((n + 1) * width, length)) for n in range(count)]


def scale_into(out: np.ndarray, values: np.ndarray, scale: float) -> None:
    """A scale of 0 masks: it leaves zeros, whatever the values are."""
    if scale == 1:
        np.copyto(out, values)
    elif scale:
        np.multiply(values, scale, out=out)
    else:
        out.fill(0)


def add_into(out: np.ndarray, rows: Sequence[np.ndarray] | np.ndarray) -> None:
    """The rows' sum, taken in their order and in the dtype of ``out``, which may itself be the first row."""
    if len(rows) == 1:
        np.copyto(out, rows[0])
        return
    np.add(rows[0], rows[1], out, dtype=out.dtype)
    for row in rows[2:]:
        np.add(out, row, out=out, dtype=out.dtype)


class Transport(abc.ABC):
    """Sums vectors of one length over the ranks. Making one, and each method but ``commit``, is collective.

    Every rank gets the same bits: an element is either summed by one rank for all, or by all in the same
    order. MPI's own reductions do not promise that. A method always returns the same buffer, valid until the next call.

    A vector counts ``scale`` times. A note is a few numbers that travel with it and are summed in float64.
    Where vectors are rounded, the first is the vector's weight.
    """

    #: The part of the vector that each rank owns.
    spans: list[slice]
    #: What rounding has so far kept back of the weighted mean, or None if this rank rounds nothing.
    residual: np.ndarray | None = None

    @abc.abstractmethod
    def total(self, note: Sequence[float]) -> list[float]:
        """The sum of the notes alone."""

    @abc.abstractmethod
    def all_reduce(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        """The sum of the vectors, and that of the notes."""

    @abc.abstractmethod
    def reduce_scatter(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        """This rank's span of the sum, and the sum of the notes."""

    @abc.abstractmethod
    def all_gather(self, chunk: np.ndarray) -> np.ndarray:
        """The vector of which each rank passes its span. Nothing is rounded."""

    def commit(self) -> None:
        """The latest sum was used, so its rounding errors become the residual."""

    def close(self) -> None:
        """Free what garbage collection cannot."""
