"""A large array that stays in its safetensors file, and is read a slice at a time."""

import dataclasses
from pathlib import Path
from types import EllipsisType
from typing import Self, overload

import numpy as np
import safetensors
from numpy.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """The tensor ``key``, or the part of it at the ``leading`` indices."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    leading: tuple[int, ...] = ()

    @overload
    def __getitem__(self, index: slice, /) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: tuple[int, EllipsisType], /) -> np.ndarray | Self: ...
    def __getitem__(self, index: slice | tuple[int, EllipsisType], /) -> np.ndarray | Self:
        if not isinstance(index, slice):
            row = dataclasses.replace(self, shape=self.shape[1:], leading=(*self.leading, index[0]))
            return row if row.shape else np.asarray(row)
        return self._read(slice(*index.indices(self.shape[0])[:2]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(), dtype)

    def _read(self, *spans: slice) -> np.ndarray:
        # The pages that were read count as the process's memory for as long as the file is open.
        with safetensors.safe_open(self.file, "numpy") as file:
            values = file.get_slice(self.key)[(*(slice(n, n + 1) for n in self.leading), *spans) or slice(None)]
        return values.reshape(values.shape[len(self.leading) :])
