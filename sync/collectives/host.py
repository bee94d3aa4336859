"""Collectives that leave the compiled code for a moment, and go through host memory."""

import contextlib
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..allreduce import AllReduce
from ..job import World
from .base import NAME, Collectives, Mean, per_weight
from .callbacks import Callbacks

Arrays = Sequence[np.ndarray]


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


class HostCollectives(Collectives):
    """Making one is collective. Up to ``note_length`` numbers are summed without a vector's buffers."""

    needs_watching = True

    def __init__(
        self, world: World, length: int, dtype: np.dtype, *, transport: str, rounded: bool, note_length: int
    ) -> None:
        wire = np.dtype(jnp.bfloat16) if rounded else None
        self._vectors = AllReduce(world, length, dtype, NAME, transport=transport, wire=wire, note_length=note_length)
        self._world, self._length, self._note_length = world, length, note_length
        #: Which of HOST_TRANSPORTS it is.
        self.kind = self._vectors.kind
        self.size, self.spans, self.rounds = world.size, self._vectors.spans, rounded and self.kind != "shared_memory"
        self.width = len(range(length)[self.spans[world.rank]])
        self.may_round_apart = world.device.platform != "cpu"
        self._callbacks = Callbacks(in_place=world.device.platform == "cpu")
        self._others: dict[tuple[int, np.dtype], AllReduce] = {}

    def rank(self) -> int:
        return self._world.rank

    def total(self, values: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        (total,), fault = self._callbacks(self._total, [_like(values.ravel())], [values.ravel()], fault)
        return total.reshape(values.shape), fault

    def _total(self, outs: Arrays, ins: Arrays) -> None:
        (values,) = ins
        if len(values) <= self._note_length:
            with np.errstate(over="ignore"):
                outs[0][:] = self._vectors.total(values.tolist())
            return
        # It is made here and not while tracing, since only here do all ranks come in the same order.
        if (key := (len(values), values.dtype)) not in self._others:
            self._others[key] = AllReduce(self._world, *key, f"a sum of {len(values)} values")
        outs[0][:] = self._others[key](values)

    def mean(
        self,
        vector: jax.Array,
        scale: jax.Array,
        note: jax.Array,
        residual: jax.Array | None,
        fault: jax.Array,
        *,
        scatter: bool,
    ) -> Mean:
        kept = [] if residual is None else [residual]
        outputs = [jax.ShapeDtypeStruct((self.width if scatter else self._length,), vector.dtype), _like(note)]
        inputs = [vector, jnp.append(scale, note), *kept]
        body = functools.partial(self._sum, scatter=scatter)
        (total, note, *kept), fault = self._callbacks(
            body, [*outputs, *map(_like, kept)], inputs, fault, overwrite=not scatter
        )
        return Mean(per_weight(total, note), note, kept[0] if kept else None, fault)

    def _sum(self, outs: Arrays, ins: Arrays, *, scatter: bool) -> None:
        """The transport applies the scale, as it has to copy the vector anyway."""
        vectors, (scale, *note) = self._vectors, ins[1].tolist()
        if vectors.residual is not None:
            vectors.residual[:] = ins[2]
        outs[0][:], outs[1][:] = (vectors.reduce_scatter if scatter else vectors.all_reduce)(ins[0], scale, note)
        if len(outs) > 2:
            vectors.commit()
            outs[2][:] = 0 if vectors.residual is None else vectors.residual

    def all_gather(self, chunk: jax.Array, old: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        def gather(outs: Arrays, ins: Arrays) -> None:
            outs[0][:] = self._vectors.all_gather(ins[1])

        (whole,), fault = self._callbacks(gather, [_like(old)], [old, chunk], fault, overwrite=True)
        return whole, fault

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self._callbacks.watching()

    def raise_failure(self) -> None:
        self._callbacks.raise_failure()

    def close(self) -> None:
        for all_reduce in (self._vectors, *self._others.values()):
            all_reduce.close()
