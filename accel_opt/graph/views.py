"""Remembers, while a function is traced, which matrices are mere parts of a flat vector.

XLA copies such a part out before a product reads it. A product that knows where it lies can read it there.
"""

import dataclasses
import weakref
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Origin:
    """The matrix, or with ``transposed`` its transpose, lies row by row in ``vector`` from ``start`` on."""

    #: It has any shape, if the matrix is all of it.
    vector: Any
    start: int
    transposed: bool = False


# By id, as tracers cannot be hashed.
_origins: dict[int, Origin] = {}


def _remember(matrix: Any, origin: Origin) -> Any:
    if isinstance(matrix, jax.core.Tracer) and matrix.ndim == 2:
        _origins[id(matrix)] = origin
        weakref.finalize(matrix, _origins.pop, id(matrix), None)
    return matrix


def part_of(vector: Any, span: slice, shape: tuple[int, ...]) -> Any:
    return _remember(vector[span].reshape(shape), Origin(vector, span.start))


def transposed(matrix: Any) -> Any:
    origin = origin_of(matrix)
    return _remember(matrix.T, dataclasses.replace(origin, transposed=not origin.transposed))


def origin_of(matrix: Any) -> Origin:
    return _origins.get(id(matrix)) or Origin(matrix, 0)
