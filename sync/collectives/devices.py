"""Collectives that stay on the devices."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..job import World
from ..transports.transport import chunks
from ..transports.xla import mesh_of
from .base import NAME, Collectives, Mean, per_weight, scaled
from .host import HostCollectives

logger = logging.getLogger("accel_opt")


class DeviceCollectives(Collectives):
    """Making one is collective. Every chunk is padded to the same width.

    Only a function from ``jit`` spans the devices, and only if it is the same program on all ranks. In any other, such
    as a user's own, they go through the host.
    """

    one_program = True

    def __init__(self, world: World, length: int, dtype: np.dtype, *, rounded: bool, note_length: int) -> None:
        self._world, self._mesh, self._length = world, mesh_of(world), length
        self.size, self.spans, self.rounds = world.size, chunks(length, world.size), rounded
        self.width = self.spans[0].stop
        self.may_round_apart, self._has_warned = world.size > 1, False
        self._through_host = functools.cache(
            lambda: HostCollectives(world, length, dtype, transport="mpi", rounded=rounded, note_length=note_length)
        )

    def _detour(self) -> Collectives | None:
        if self._mesh.is_active():
            return None
        return self._through_host() if self.size > 1 else Collectives(self._length)

    def _padded(self, chunk: jax.Array) -> jax.Array:
        return jnp.pad(chunk, (0, self.width - len(chunk)))

    def rank(self) -> int | jax.Array:
        return self._mesh.rank() if self._mesh.is_active() else self._world.rank

    def total(self, values: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        if detour := self._detour():
            return detour.total(values, fault)
        total = self._mesh.total(_after(fault, values))
        return total, _after(total, fault)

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
        if detour := self._detour():
            mean = detour.mean(vector, scale, note, residual, fault, scatter=scatter)
            return mean._replace(vector=self._padded(mean.vector)) if scatter else mean
        if residual is None and not scatter:  # One collective serves both.
            total, fault = self.total(jnp.append(scaled(vector, scale), note), fault)
            note = total[len(vector) :]
            return Mean(per_weight(total[: len(vector)], note), note, None, fault)
        note, fault = self.total(note, fault)
        reduce = self._mesh.reduce_scatter if scatter else self._mesh.all_reduce
        vector, residual = reduce(per_weight(scaled(vector, scale), note), residual)
        return Mean(vector, note, residual, _after(vector, fault))

    def own_chunk(self, vector: jax.Array) -> tuple[jax.Array, int | jax.Array]:
        if detour := self._detour():
            chunk, start = detour.own_chunk(vector)
            return self._padded(chunk), start
        return self._mesh.own_chunk(vector)

    def all_gather(self, chunk: jax.Array, old: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        if detour := self._detour():
            return detour.all_gather(chunk[: detour.width], old, fault)
        whole = self._mesh.all_gather(_after(fault, chunk), self._length)
        return whole, _after(whole, fault)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self._mesh.jit(function, NAME, self._call_apart, **options)

    def _call_apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._has_warned and self._world.rank == 0:
            logger.warning(
                "The ranks' programs differ, so their sums take the slower way through the host. To keep them on the "
                "devices, give every rank the same shapes and constants; in a run, the same number of environments."
            )
        self._has_warned = True
        with self._through_host().watching():
            return jax.block_until_ready(function(*arguments))

    def raise_failure(self) -> None:
        if self._through_host.cache_info().currsize:
            self._through_host().raise_failure()

    def close(self) -> None:
        if self._through_host.cache_info().currsize:
            self._through_host().close()


def _after(earlier: jax.Array, values: jax.Array) -> jax.Array:
    """``values``, which now need ``earlier``. XLA drops its own barriers before it settles the order of kernels."""
    first = jax.lax.optimization_barrier(earlier.ravel()[0])
    return jnp.where((first < 0) & (first > 0), 0, values)
