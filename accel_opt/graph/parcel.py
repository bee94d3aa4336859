"""Several arrays as one vector of words, to cross between the host and a GPU in one transfer."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WORD = np.dtype(np.uint32)
# Each array starts on a multiple of so many words, so that any dtype is aligned.
_STEP = 4
# Beside the bytes of a larger array the cost of a transfer is no matter, and a further copy would be.
_MOST_BYTES = 1 << 20

#: The position, shape and dtype of each packed value.
Contents = tuple[tuple[int, tuple[int, ...], np.dtype], ...]


def fits(value: Any) -> bool:
    return value.dtype.kind in "biuf" and 0 < value.size * value.dtype.itemsize <= _MOST_BYTES


def _spans(contents: Contents) -> Iterator[tuple[int, slice, tuple[int, ...], np.dtype]]:
    start = 0
    for position, shape, dtype in contents:
        words = -(-math.prod(shape) * dtype.itemsize // (_STEP * _WORD.itemsize)) * _STEP
        yield position, slice(start, start + words), shape, dtype
        start += words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parcel:
    words: Any
    #: All the values, with None for those that are packed.
    loose: list[Any]
    contents: Contents = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, values: Sequence[Any], positions: Sequence[int]) -> "Parcel":
        """On the host, with room for the values at ``positions``."""
        contents = tuple((n, values[n].shape, values[n].dtype) for n in positions)
        length = max((span.stop for _, span, _, _ in _spans(contents)), default=0)
        return cls(np.zeros(length, _WORD), [None] * len(values), contents)

    def views(self) -> dict[int, np.ndarray]:
        """The packed values by position, over words that are on the host."""
        return {
            position: self.words[span].view(dtype)[: math.prod(shape)].reshape(shape)
            for position, span, shape, dtype in _spans(self.contents)
        }

    @classmethod
    def pack(cls, values: Sequence[Any]) -> "Parcel":
        """While tracing."""
        positions = [n for n, value in enumerate(values) if fits(value)]
        contents, parts = cls.empty(values, positions).contents, [jnp.zeros(0, _WORD)]
        for position, span, _, dtype in _spans(contents):
            flat = jnp.ravel(values[position]).astype(np.uint8 if dtype.kind == "b" else dtype)
            padded = jnp.pad(flat, (0, (span.stop - span.start) * _WORD.itemsize // dtype.itemsize - len(flat)))
            parts.append(_recast(padded, _WORD))
        return cls(jnp.concatenate(parts), [None if n in positions else v for n, v in enumerate(values)], contents)

    def unpack(self) -> list[Any]:
        """While tracing."""
        values = list(self.loose)
        for position, span, shape, dtype in _spans(self.contents):
            flat = _recast(self.words[span], np.dtype(np.uint8) if dtype.kind == "b" else dtype)
            values[position] = flat[: math.prod(shape)].reshape(shape).astype(dtype)
        return values

    def to_host(self) -> list[np.ndarray]:
        packed = Parcel(np.array(self.words), self.loose, self.contents).views()
        return [packed[n] if value is None else np.array(value) for n, value in enumerate(self.loose)]


def _recast(vector: Any, dtype: np.dtype) -> Any:
    """The same bytes as another dtype."""
    if dtype.itemsize > vector.dtype.itemsize:
        vector = vector.reshape(-1, dtype.itemsize // vector.dtype.itemsize)
    return jax.lax.bitcast_convert_type(vector, dtype).ravel()
