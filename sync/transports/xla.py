"""Sums on the devices, by collectives within a compiled function: NCCL on GPUs, gloo on CPUs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ..job import World
from ..waiting import RankError
from .programs import AXIS, MeshProgram, Watchdog


class DeviceMesh:
    """One device of each rank. The methods that take arrays are for functions that ``jit`` compiles.

    A chunk is a 1/size part of a vector that has been padded with zeros to divide evenly.
    """

    def __init__(self, world: World, devices: list[jax.Device]) -> None:
        self._world, self._watchdog = world, Watchdog(world)
        self.devices = Mesh(devices, (AXIS,))

    def jit(
        self,
        function: Callable[..., Any],
        name: str = "a sum",
        otherwise: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Callable[..., Any]:
        """Where the ranks' programs differ, ``otherwise`` gets the function from ``jax.jit`` and the arguments."""

        def refuse(*_: Any) -> None:
            raise RankError(f"The ranks have different programs for {name}.")

        place = {"world": self._world, "mesh": self.devices, "watchdog": self._watchdog}
        return MeshProgram(function, options, name=name, otherwise=otherwise or refuse, **place)  # type: ignore[arg-type]

    def is_active(self) -> bool:
        """Whether the function that is being traced is one from ``jit``."""
        try:
            jax.lax.axis_size(AXIS)
        except NameError:
            return False
        return True

    def rank(self) -> jax.Array:
        return jax.lax.axis_index(AXIS)

    def total(self, values: Any) -> Any:
        return jax.lax.psum(values, AXIS)

    def _rows(self, vector: Any) -> Any:
        return jnp.pad(vector, (0, -len(vector) % self.devices.size)).reshape(self.devices.size, -1)

    def own_chunk(self, vector: Any) -> tuple[Any, Any]:
        """This rank's chunk, and where it starts."""
        rows, rank = self._rows(vector), jax.lax.axis_index(AXIS)
        return jax.lax.dynamic_index_in_dim(rows, rank, keepdims=False), rank * rows.shape[1]

    def all_gather(self, chunk: Any, length: int) -> Any:
        return jax.lax.all_gather(chunk, AXIS, tiled=True)[:length]

    def reduce_scatter(self, vector: Any, residual: Any) -> tuple[Any, Any]:
        """This rank's chunk of the sum, and the next residual. Given one, the vector travels as bfloat16."""
        if residual is None:
            return jax.lax.psum_scatter(self._rows(vector), AXIS), None
        bits, residual = _rounded(vector + residual)
        # A collective sum would round again at every hop, with nobody to keep the error.
        return _widened(jax.lax.all_to_all(self._rows(bits), AXIS, 0, 0), vector.dtype).sum(axis=0), residual

    def all_reduce(self, vector: Any, residual: Any) -> tuple[Any, Any]:
        """The sum, and the next residual. Given one, the vector and the sum travel as bfloat16."""
        if residual is None:
            return self.total(vector), None
        chunk, residual = self.reduce_scatter(vector, residual)
        bits, errors = _rounded(chunk)
        residual = self._rows(residual).at[jax.lax.axis_index(AXIS)].add(errors).ravel()[: len(vector)]
        return _widened(self.all_gather(bits, len(vector)), vector.dtype), residual


@functools.cache
def mesh_of(world: World) -> DeviceMesh:
    """Collective the first time."""
    world.start_mesh()
    by_id = {device.id: device for device in jax.devices(world.device.platform)}
    mesh = DeviceMesh(world, [by_id[number] for number in world.gather(world.device.id, name="the mesh")])
    # The first collective connects the ranks, under a short time-out of XLA's own. They are all here now.
    mesh.jit(mesh.total, "the first collective")(np.float32(0)).block_until_ready()
    return mesh


def _rounded(values: Any) -> tuple[Any, Any]:
    """The bits of the nearest bfloat16 values, and the errors. XLA may drop a mere cast there and back."""
    nearest = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return jax.lax.bitcast_convert_type(nearest.astype(jnp.bfloat16), np.uint16), values - nearest


def _widened(bits: Any, dtype: Any) -> Any:
    return jax.lax.bitcast_convert_type(bits, jnp.bfloat16).astype(dtype)
