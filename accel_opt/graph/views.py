"""Remembers, while a function is traced, which arrays are mere views of others.

XLA copies a part of a flat vector out before a product reads it, and may transpose images back and forth between two
convolutions. A kernel that knows where an array lies can read it there.
"""

import dataclasses
import weakref
from typing import Any, Generic, TypeVar

import jax

_Note = TypeVar("_Note")


class Notes(Generic[_Note]):
    """Something about a traced array, for as long as that lives. They go by id, as tracers cannot be hashed."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Note] = {}

    def keep(self, array: Any, note: _Note) -> Any:
        """Returns the array."""
        if isinstance(array, jax.core.Tracer) and id(array) not in self._by_id:
            self._by_id[id(array)] = note
            weakref.finalize(array, self._by_id.pop, id(array), None)
        return array

    def get(self, array: Any) -> _Note | None:
        return self._by_id.get(id(array))


@dataclasses.dataclass(frozen=True)
class Origin:
    """The matrix, or with ``transposed`` its transpose, lies row by row in ``vector`` from ``start`` on."""

    #: It has any shape, if the matrix is all of it.
    vector: Any
    start: int
    transposed: bool = False


_origins: Notes[Origin] = Notes()
_channels_last: Notes[jax.Array] = Notes()


def part_of(vector: Any, span: slice, shape: tuple[int, ...]) -> Any:
    part = vector[span].reshape(shape)
    return _origins.keep(part, Origin(vector, span.start)) if len(shape) == 2 else part


def transposed(matrix: Any) -> Any:
    origin = origin_of(matrix)
    return _origins.keep(matrix.T, dataclasses.replace(origin, transposed=not origin.transposed))


def origin_of(matrix: Any) -> Origin:
    return _origins.get(matrix) or Origin(matrix, 0)


def channels_first(images: Any) -> Any:
    """From (batch, rows, columns, channels) to the order that graphs have."""
    return _channels_last.keep(images.transpose(0, 3, 1, 2), images)


def channels_last(images: Any) -> Any:
    stored = _channels_last.get(images)
    return images.transpose(0, 2, 3, 1) if stored is None else stored


def has_channels_last(images: Any) -> bool:
    """Whether that is how they are stored."""
    return _channels_last.get(images) is not None
