"""Several devices of one process. XLA divides the work itself, so that the result is that of one device."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..transports.programs import donations
from .base import Collectives

_Tree = TypeVar("_Tree")


def local_devices(first: jax.Device, count: int) -> list[jax.Device]:
    others = [device for device in jax.local_devices(backend=first.platform) if device != first]
    if count > 1 + len(others):
        fix = (
            f"JAX_NUM_CPU_DEVICES={count} divides the CPU" if first.platform == "cpu" else "check CUDA_VISIBLE_DEVICES"
        )
        raise ValueError(
            f"devices is {count}, but this process has {1 + len(others)} of the kind {first.platform!r}. "
            f"Ask for fewer, or give it more: {fix}. Under a launcher each rank has one GPU."
        )
    return [first, *others][:count]


class LocalCollectives(Collectives):
    """Results lie whole on every device."""

    def __init__(self, length: int, devices: list[jax.Device]) -> None:
        super().__init__(length)
        self._mesh = Mesh(devices, ("devices",))
        self._whole = NamedSharding(self._mesh, PartitionSpec())
        self._divided = NamedSharding(self._mesh, PartitionSpec("devices"))
        #: By the id of a variable's array, its copies on the other devices. It thus never has to travel again.
        self._copies: dict[int, list[jax.Array]] = {}

    def split(self, arrays: _Tree) -> _Tree:
        def divided(array: jax.Array) -> jax.Array:
            if not (array.ndim and array.size):
                return array
            # JAX cannot pass unequal parts into or out of a program, so XLA must not carry them that far.
            array = self.join(array) if len(array) % self._mesh.size else array
            return jax.lax.with_sharding_constraint(array, self._divided)

        return jax.tree.map(divided, arrays)

    def join(self, arrays: _Tree) -> _Tree:
        return jax.lax.with_sharding_constraint(arrays, self._whole)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        compiled = jax.jit(function, out_shardings=self._whole, **options)

        def call(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            return compiled(*jax.tree.unflatten(structure, map(self._spread, leaves, donations(arguments, options))))

        return call

    def jit_for_variables(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        compiled = self.jit(function, **options)
        return lambda *arguments: jax.tree.map(self._first, compiled(*arguments))

    def _spread(self, value: Any, is_donated: bool) -> jax.Array:
        if copies := self._copies.get(id(value)):
            return jax.make_array_from_single_device_arrays(value.shape, self._whole, [value, *copies])
        # Of a batch on the host, each device needs only its part.
        divides = isinstance(value, np.ndarray) and value.ndim and value.size and len(value) % self._mesh.size == 0
        return jax.device_put(value, self._divided if divides and not is_donated else self._whole)

    def _first(self, result: jax.Array) -> jax.Array:
        first, *copies = (shard.data for shard in result.addressable_shards)
        self._copies[id(first)] = copies
        weakref.finalize(first, self._copies.pop, id(first), None)
        return first
