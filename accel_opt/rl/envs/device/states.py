"""One form for an environment's state, whether ``reset`` or ``step`` made it, as a scan and a checkpoint need."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.rl.envs.device.spaces import MisfitError, as_array
from accel_opt.rl.envs.device_env import PyTree


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _named(state: PyTree) -> dict[str, object]:
    return {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(state)}


@dataclasses.dataclass(frozen=True)
class _Leaf:
    shape: tuple[int, ...]
    dtype: np.dtype
    #: Whether ``reset`` left the dtype open, by giving a Python number or a weak type.
    is_open: bool
    #: The generator's name, if this is a random key.
    generator: str | None


class StateForm:
    """The tree, shapes and dtypes of a state. It is made inside a trace, from a first state and a step from there."""

    def __init__(self, first: PyTree, step: Callable[[PyTree], PyTree]) -> None:
        self._tree: PyTree = jax.tree.structure(first)
        self._leaves = {name: self._describe(name, leaf) for name, leaf in _named(first).items()}
        arrays = self._arrays(first, "reset")
        while True:  # An open dtype widens to what step gives, and that may widen another.
            stepped = self._arrays(step(jax.tree.unflatten(self._tree, arrays)), "step")
            wider = [
                array.astype(jnp.result_type(array, new))
                if leaf.is_open and not _is_key(new) and jnp.result_type(array, new) != array.dtype
                else array
                for leaf, array, new in zip(self._leaves.values(), arrays, stepped, strict=True)
            ]
            if all(new is old for new, old in zip(wider, arrays, strict=True)):
                break
            arrays = wider
        for (name, leaf), array in zip(self._leaves.items(), arrays, strict=True):
            if not leaf.generator and array.dtype.kind not in "biuf":
                raise MisfitError(f"{name} is {array.dtype}, which a checkpoint cannot hold")
            self._leaves[name] = dataclasses.replace(leaf, dtype=array.dtype)

    @staticmethod
    def _describe(name: str, leaf: object) -> _Leaf:
        try:
            array = as_array(leaf, f"reset's {name}")
        except MisfitError as error:
            raise MisfitError(f"{error}. Keep arrays in a tuple, dict or NamedTuple") from None
        if _is_key(array):
            return _Leaf(array.shape, array.dtype, False, str(jax.random.key_impl(array)))
        return _Leaf(array.shape, array.dtype, isinstance(leaf, bool) or array.weak_type, None)

    def _arrays(self, state: PyTree, source: str) -> list[jax.Array]:
        named = _named(state)
        if self._tree != (tree := jax.tree.structure(state)):
            faults = [f"lacks {name}" for name in self._leaves if name not in named]
            faults += [f"adds {name}" for name in named if name not in self._leaves]
            fault = " and ".join(faults) or f"is {tree} in place of {self._tree}"
            raise MisfitError(f"{source}'s state must be built as reset's is, but it {fault}")
        arrays = [as_array(leaf, f"{source}'s {name}") for name, leaf in named.items()]
        for (name, leaf), array in zip(self._leaves.items(), arrays, strict=True):
            if array.shape != leaf.shape:
                raise MisfitError(f"{name} has the shape {leaf.shape} after reset, but {array.shape} after {source}")
        return arrays

    def pack(self, state: PyTree, source: str) -> PyTree:
        """The state that ``source`` gave, with strong dtypes, and with random keys as their data."""
        packed = []
        for (name, leaf), array in zip(self._leaves.items(), self._arrays(state, source), strict=True):
            may_be_cast = (leaf.is_open or array.weak_type) and not (leaf.generator or _is_key(array))
            if array.dtype != leaf.dtype and not (may_be_cast and jnp.result_type(leaf.dtype, array) == leaf.dtype):
                raise MisfitError(f"{name} is {leaf.dtype} after reset, but {array.dtype} after {source}")
            packed.append(jax.random.key_data(array) if leaf.generator else jnp.asarray(array, leaf.dtype))
        return self._tree.unflatten(packed)

    def unpack(self, state: PyTree) -> PyTree:
        """A packed state as the environment knows it."""
        return self._tree.unflatten(
            jax.random.wrap_key_data(array, impl=leaf.generator) if leaf.generator else jnp.asarray(array)
            for leaf, array in zip(self._leaves.values(), jax.tree.leaves(state), strict=True)
        )
