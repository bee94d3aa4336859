"""Moves large arrays a few megabytes at a time, so that no second copy of the whole is ever in memory."""

import math
from typing import Protocol

import numpy as np

BYTES = 4 << 20


class Rows(Protocol):
    """An array, or something that makes a slice of one on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, span: slice, /) -> np.ndarray: ...


def of(rows: Rows) -> list[slice]:
    """Slices that cover the first axis. The last reaches back, so that one compiled function serves all."""
    length, *row = rows.shape
    count = max(1, min(length, BYTES // max(1, math.prod(row) * rows.dtype.itemsize)))
    return [slice(min(start, length - count), start + count) for start in range(0, length, count)]


def copy(rows: Rows, into: np.ndarray) -> None:
    """To the start of ``into``."""
    for span in of(rows):
        into[: rows.shape[0]][span] = rows[span]
