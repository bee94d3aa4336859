"""Errors in compiled code, which cannot raise. A check gives a fault: an int32 that is 0, or that stands for one."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

#: Smaller numbers are left to others. None is so large that float32 would round it.
FIRST_CODE = 256
_errors: dict[int, tuple[type[Exception], str]] = {}


class Checked(NamedTuple):
    """Values that count only if the fault is 0. It is None if nothing had to be checked."""

    results: Sequence[jax.Array]
    fault: jax.Array | None


def fault_if(failed: jax.Array, kind: type[Exception], message: str) -> jax.Array:
    """The code follows from the message, so that a program is the same in every process, and can be cached."""
    code = FIRST_CODE + zlib.crc32(message.encode()) % (1 << 23)
    while _errors.setdefault(code, (kind, message)) != (kind, message):
        code += 1
    return jnp.where(failed, np.int32(code), np.int32(0))


def first(faults: Iterable[jax.Array | None]) -> jax.Array | None:
    """The first that is not 0."""
    given = [fault for fault in faults if fault is not None]
    return functools.reduce(then, given) if given else None


def then(fault: jax.Array, later: jax.Array | None) -> jax.Array:
    """``fault``, or if that is 0 the later one."""
    return fault if later is None else jnp.where(fault != 0, fault, later)


def error_for(code: int) -> Exception:
    kind, message = _errors.get(code, (RuntimeError, "An index or an assertion of another process's graph has failed."))
    return kind(message)


def require_none(fault: jax.Array | np.ndarray | None) -> None:
    """On the host: raise what the fault stands for."""
    if fault is not None and (code := int(fault)):
        raise error_for(code)


class Trail:
    """Follows faults to the values that they spoil, so that one in a branch that is not taken does not count.

    A value has a set of marks, one for each check that it depends on.
    """

    def __init__(self) -> None:
        self._faults: list[jax.Array] = []

    def mark(self, fault: jax.Array | None) -> frozenset[int]:
        if fault is None:
            return frozenset()
        self._faults.append(fault)
        return frozenset([len(self._faults) - 1])

    def fault(self, marks: frozenset[int]) -> jax.Array | None:
        return first(self._faults[mark] for mark in sorted(marks))

    def either(self, condition: jax.Array | np.ndarray, yes: frozenset[int], no: frozenset[int]) -> frozenset[int]:
        """The marks of a value that the condition chooses."""
        if not isinstance(condition, jax.Array):
            return yes if condition else no
        if yes == no:
            return yes
        a, b = (np.int32(0) if fault is None else fault for fault in (self.fault(yes - no), self.fault(no - yes)))
        return yes & no | self.mark(jnp.where(condition, a, b))
