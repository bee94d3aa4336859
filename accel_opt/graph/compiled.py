"""Pure functions that serve both by themselves and within a caller's own trace."""

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax

_P = ParamSpec("_P")
_R = TypeVar("_R")
_in_own_jit = contextvars.ContextVar("in_own_jit", default=False)
_FEW_SHAPES, _MOST_SHAPES = 8, 40


class Variants:
    """``jit(function, **options)``, which keeps only what it has compiled for the latest sets of shapes.

    JAX keeps all, at megabytes and dozens of memory mappings each, until Linux allows the process no more. It can
    only forget a whole function, so each set gets its own. While there are few, one serves all and spares the look-up.
    """

    def __init__(self, function: Callable[..., object], jit: Callable[..., Callable], **options: object) -> None:
        def make(_: Hashable) -> Callable:
            @functools.wraps(function)
            def traced(*arguments: object, **keywords: object) -> object:
                traces.append(None)
                return function(*arguments, **keywords)

            return jit(traced, **options)

        self._traces = traces = deque[None](maxlen=_FEW_SHAPES)
        self._for_shapes = functools.lru_cache(_MOST_SHAPES)(make)

    def choose(self, arguments: object) -> Callable:
        """The function to call with these arguments."""
        if len(self._traces) < _FEW_SHAPES:
            return self._for_shapes(None)
        leaves, structure = jax.tree.flatten(arguments)
        return self._for_shapes((structure, *[getattr(leaf, "shape", ()) for leaf in leaves]))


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

    alone = Variants(outermost, jit, **options)

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        given = arguments, keywords
        return (function if is_tracing(given) else alone.choose(given))(*arguments, **keywords)

    return call
