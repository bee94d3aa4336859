"""Sums on the devices, by collectives within a compiled function: NCCL on GPUs, gloo on CPUs."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import ending
from ..job import World
from ..waiting import RankError, Stopwatch

_AXIS = "ranks"
_WATCHDOG_PERIOD = 0.2
#: JAX 0.12 pairs collectives on CPU by a hash of the program, and hangs if the ranks' programs differ in any way.
WORKS_ON_CPU = jax.__version_info__ < (0, 11)


class DeviceMesh:
    """One device of each rank. The methods that take arrays are for functions that ``jit`` compiles.

    A chunk is a 1/size part of a vector that has been padded with zeros to divide evenly.
    """

    def __init__(self, world: World) -> None:
        self._world, self._device = world, world.device
        by_id = {device.id: device for device in jax.devices(self._device.platform)}
        self._mesh = Mesh([by_id[number] for number in world.gather(self._device.id, name="the mesh")], (_AXIS,))
        self._sharding = NamedSharding(self._mesh, PartitionSpec())
        self._lock = threading.Lock()
        self._current: tuple[str, Stopwatch] | None = None
        if world.size > 1:
            threading.Thread(target=self._keep_watch, name="accel-opt watchdog", daemon=True).start()
        # The first collective connects the ranks, under a short time-out of XLA's own. They are all here now.
        with self.watching("the first collective"):
            self.jit(self.total)(np.float32(0)).block_until_ready()

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Like ``jax.jit``: each rank passes its own arrays, and gets its own.

        To JAX they are all replicated, unchecked. That relabels a buffer without copying it, and lets ranks have
        batches of different sizes, so long as the collectives in their functions match.
        """
        spec = PartitionSpec()
        mapped = jax.shard_map(function, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False)
        compiled = jax.jit(mapped, **options)

        def widen(value: Any) -> Any:
            is_here = isinstance(value, jax.Array) and value.device == self._device
            local = value if is_here else jax.device_put(value, self._device)
            return jax.make_array_from_single_device_arrays(local.shape, self._sharding, [local])

        def call(*arguments: Any) -> Any:
            return jax.tree.map(lambda array: array.addressable_data(0), compiled(*jax.tree.map(widen, arguments)))

        return call

    def is_active(self) -> bool:
        """Whether the function that is being traced is one from ``jit``."""
        try:
            jax.lax.axis_size(_AXIS)
        except NameError:
            return False
        return True

    def rank(self) -> jax.Array:
        return jax.lax.axis_index(_AXIS)

    def total(self, values: Any) -> Any:
        return jax.lax.psum(values, _AXIS)

    def _rows(self, vector: Any) -> Any:
        return jnp.pad(vector, (0, -len(vector) % self._world.size)).reshape(self._world.size, -1)

    def own_chunk(self, vector: Any) -> tuple[Any, Any]:
        """This rank's chunk, and where it starts."""
        rows, rank = self._rows(vector), jax.lax.axis_index(_AXIS)
        return jax.lax.dynamic_index_in_dim(rows, rank, keepdims=False), rank * rows.shape[1]

    def all_gather(self, chunk: Any, length: int) -> Any:
        return jax.lax.all_gather(chunk, _AXIS, tiled=True)[:length]

    def reduce_scatter(self, vector: Any, residual: Any) -> tuple[Any, Any]:
        """This rank's chunk of the sum, and the next residual. Given one, the vector travels as bfloat16."""
        if residual is None:
            return jax.lax.psum_scatter(self._rows(vector), _AXIS), None
        bits, residual = _rounded(vector + residual)
        # A collective sum would round again at every hop, with nobody to keep the error.
        return _widened(jax.lax.all_to_all(self._rows(bits), _AXIS, 0, 0), vector.dtype).sum(axis=0), residual

    def all_reduce(self, vector: Any, residual: Any) -> tuple[Any, Any]:
        """The sum, and the next residual. Given one, the vector and the sum travel as bfloat16."""
        if residual is None:
            return self.total(vector), None
        chunk, residual = self.reduce_scatter(vector, residual)
        bits, errors = _rounded(chunk)
        residual = self._rows(residual).at[jax.lax.axis_index(_AXIS)].add(errors).ravel()[: len(vector)]
        return _widened(self.all_gather(bits, len(vector)), vector.dtype), residual

    @contextlib.contextmanager
    def watching(self, operation: str) -> Iterator[None]:
        """Around a call with collectives and the wait for its results. Nothing can interrupt those but an abort."""
        self._current = operation, Stopwatch()
        try:
            yield
        finally:
            with self._lock:
                self._current = None
        if self._world.size > 1:
            self._world._watch.complete()

    def _keep_watch(self) -> None:
        watch = self._world._watch
        while True:
            time.sleep(_WATCHDOG_PERIOD)
            with self._lock:  # So that this thread calls MPI only while the main one is in XLA.
                if self._current is None:
                    continue
                operation, waited = self._current
                try:
                    watch.require_everyone(operation)
                    if waited.read() > watch.timeout:
                        raise watch.timed_out(operation)
                except RankError as error:
                    ending.abort(self._world._mpi, f"gave up: {str(error).rstrip('.')}", 1)


@functools.cache
def mesh_of(world: World) -> DeviceMesh:
    """Collective the first time."""
    world.start_mesh()
    return DeviceMesh(world)


def _rounded(values: Any) -> tuple[Any, Any]:
    """The bits of the nearest bfloat16 values, and the errors. XLA may drop a mere cast there and back."""
    nearest = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return jax.lax.bitcast_convert_type(nearest.astype(jnp.bfloat16), np.uint16), values - nearest


def _widened(bits: Any, dtype: Any) -> Any:
    return jax.lax.bitcast_convert_type(bits, jnp.bfloat16).astype(dtype)
