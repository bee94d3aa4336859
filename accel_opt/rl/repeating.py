"""Doing a thing a number of times that only the device knows, without making the host wait for that number."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp

from accel_opt.graph import cpu
from accel_opt.optim.rule import keep_if

_Carry = TypeVar("_Carry")


@runtime_checkable
class Lockable(Protocol):
    """A part of a state that is too large to be chosen between two versions. So it holds back its own writes."""

    def locked_unless(self, wanted: jax.Array) -> Self: ...

    def unlocked(self, before: Self, wanted: jax.Array) -> Self:
        """Unless ``wanted``, it is now again what it was ``before`` it was locked."""


def _is_lockable(part: object) -> bool:
    return isinstance(part, Lockable)


def _only_if(wanted: jax.Array, body: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    """The work is done in any case, and then dropped."""

    def lock(part: Any) -> Any:
        return part.locked_unless(wanted) if _is_lockable(part) else part

    def choose(new: Any, old: Any) -> Any:
        return new.unlocked(old, wanted) if _is_lockable(new) else keep_if(wanted, new, old)

    return jax.tree.map(choose, body(jax.tree.map(lock, carry, is_leaf=_is_lockable)), carry, is_leaf=_is_lockable)


def repeat(count: jax.Array, body: Callable[[Any, _Carry], _Carry], carry: _Carry, *, most: int) -> _Carry:
    """``body(index, carry)`` so many times, within a trace or not. It updates large arrays in place.

    On a CPU a turn that is not taken costs nothing. On a GPU the host would have to wait for the count, so there all
    ``most`` turns run, and those too many change nothing.
    """
    if not isinstance(count, jax.core.Tracer):
        for index in range(int(count)):
            carry = body(index, carry)
        return carry
    if cpu.in_use():
        return jax.lax.fori_loop(0, count, body, carry)

    def turn(index: jax.Array, carry: _Carry) -> _Carry:
        return _only_if(index < count, lambda carry: body(index, carry), carry)

    return turn(jnp.int32(0), carry) if most == 1 else jax.lax.fori_loop(0, most, turn, carry)
