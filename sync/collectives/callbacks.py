"""Calls from compiled code back into Python, which may fail and may be interrupted."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .base import FAILED
from .guard import Guard

#: Takes the outputs, which it fills, and then the inputs.
Body = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]


class Callbacks(Guard):
    """The outputs of one that fails are NaN."""

    def __init__(self, *, in_place: bool) -> None:
        super().__init__()
        self._call = _call_in_place if in_place else _call_on_copies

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
            if not self.attempt(body, outs[:-1], ins[:-1]):
                outs[-1][...] = FAILED
                for out in outs[int(overwrite) : -1]:
                    out.fill(np.nan)

        scalar = jax.ShapeDtypeStruct((), np.int32)
        *results, fault = self._call(guarded, [*outputs, scalar], [*inputs, fault], overwrite)
        return results, fault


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
