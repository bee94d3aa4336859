"""Calls from compiled code back into Python, which may fail and may be interrupted."""

# `signal` wraps it in conversions to enums, which would take a tenth of a small step.
import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .base import FAILED

#: Takes the outputs, which it fills, and then the inputs.
Body = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Callbacks:
    """An exception that leaves a callback costs the program its donated arrays. So within ``watching`` none does.

    It is kept for ``raise_failure``, and the outputs are NaN. Signal handlers raise too, and Python would run them as
    the callback begins; they are held back until it can catch what they raise.
    """

    def __init__(self, *, in_place: bool) -> None:
        self._call = _call_in_place if in_place else _call_on_copies
        self._failure: BaseException | None = None
        self._watched = self._catching = False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: list[int] = []

    def __call__(
        self,
        body: Body,
        outputs: Sequence[jax.ShapeDtypeStruct],
        inputs: Sequence[jax.Array],
        fault: jax.Array,
        *,
        overwrite: bool = False,
    ) -> tuple[list[jax.Array], jax.Array]:
        """With ``overwrite``, the first output starts as the first input, in its buffer, and a failure leaves it so."""

        def guarded(outs: Sequence[np.ndarray], ins: Sequence[np.ndarray]) -> None:
            outs[-1][...] = ins[-1]
            if not self._attempt(body, outs[:-1], ins[:-1]):
                outs[-1][...] = FAILED
                for out in outs[int(overwrite) : -1]:
                    out.fill(np.nan)

        scalar = jax.ShapeDtypeStruct((), np.int32)
        *results, fault = self._call(guarded, [*outputs, scalar], [*inputs, fault], overwrite)
        return results, fault

    def _attempt(self, body: Body, outs: Sequence[np.ndarray], ins: Sequence[np.ndarray]) -> bool:
        if self._failure:
            return False
        try:
            try:
                self._catching = threading.current_thread() is threading.main_thread()
                if self._catching:
                    self._deliver()
                body(outs, ins)
            finally:
                self._catching = False
        except BaseException as error:
            if not self._watched:  # The program is the user's own, who may never look at the fault.
                raise
            self._failure = error
        return not self._failure

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._held.append(number)
        if self._catching:
            self._deliver()

    def _deliver(self) -> None:
        while self._held:
            number = self._held.pop(0)
            self._handlers[number](number, None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}
        try:
            for number in self._handlers:
                _signal.signal(number, self._receive)
            self._watched = True
            yield
        finally:
            self._watched = False
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
            self._deliver()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


def _call_in_place(
    body: Body, outputs: list[jax.ShapeDtypeStruct], inputs: list[jax.Array], overwrite: bool
) -> list[jax.Array]:
    """On CPU, Python works on XLA's own buffers. That takes a tenth of the time of the other callbacks."""

    def call(_: object, outs: Sequence[object], *ins: object) -> None:
        body(list(map(np.asarray, outs)), list(map(np.asarray, ins)))

    aliases = {0: 0} if overwrite else None
    return buffer_callback(call, outputs, vmap_method="sequential", input_output_aliases=aliases)(*inputs)


def _call_on_copies(
    body: Body, outputs: list[jax.ShapeDtypeStruct], inputs: list[jax.Array], overwrite: bool
) -> list[jax.Array]:
    """Arrays cross as 32-bit words: the callback may run on a thread where JAX would narrow 64-bit values."""
    layouts = [(array.dtype, array.shape) for array in inputs]

    def call(*words: jax.Array) -> list[np.ndarray]:
        outs = [np.empty(output.shape, output.dtype) for output in outputs]
        ins = [np.asarray(w).view(dtype).reshape(shape) for w, (dtype, shape) in zip(words, layouts, strict=True)]
        if overwrite:
            outs[0][...] = ins[0]
        body(outs, ins)
        return [out.reshape(-1).view(np.uint32) for out in outs]

    sizes = [jax.ShapeDtypeStruct((output.size * output.dtype.itemsize // 4,), np.uint32) for output in outputs]
    results = jax.pure_callback(call, sizes, *(a.ravel().view(np.uint32) for a in inputs), vmap_method="sequential")
    return [words.view(output.dtype).reshape(output.shape) for words, output in zip(results, outputs, strict=True)]
