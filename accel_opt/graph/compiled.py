"""Pure functions that serve both by themselves and within a caller's own trace."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

_P = ParamSpec("_P")
_R = TypeVar("_R")
_in_own_jit = contextvars.ContextVar("in_own_jit", default=False)


@functools.cache
def _probe() -> Callable[[], object]:
    return jax.jit(lambda: False)


def is_tracing(*values: object) -> bool:
    """Whether this runs under ``jit``, ``scan`` or ``vmap``. The first two trace constants too."""
    has_tracer = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    return has_tracer or isinstance(_probe()(), jax.core.Tracer)


def is_in_own_jit() -> bool:
    """Whether the trace is one that ``compiled`` began."""
    return _in_own_jit.get()


def compiled(function: Callable[_P, _R], jit: Callable[..., Any] = jax.jit, **options: Any) -> Callable[_P, _R]:
    """Within a trace, ``function`` itself; else ``jit(function, **options)``, which only an outermost call may be."""

    @functools.wraps(function)
    def outermost(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        token = _in_own_jit.set(True)
        try:
            return function(*arguments, **keywords)
        finally:
            _in_own_jit.reset(token)

    alone = jit(outermost, **options)

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        return (function if is_tracing(arguments, keywords) else alone)(*arguments, **keywords)

    return call
