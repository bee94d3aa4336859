"""Choosing between two computations by a value that only the device knows."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp

_Tree = TypeVar("_Tree")
_allowed = contextvars.ContextVar("branches", default=True)


@contextlib.contextmanager
def no_branches() -> Iterator[None]:
    """Around a trace. At a branch a GPU makes the host wait, which would stall every call that is queued behind it."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def either(condition: jax.Array, chosen: Callable[[], _Tree], otherwise: Callable[[], _Tree]) -> _Tree:
    """``lax.cond``. Where branches are not allowed it computes both, and drops one."""
    if _allowed.get():
        return jax.lax.cond(condition, chosen, otherwise)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen(), otherwise())
