"""Gymnasium's spaces in JAX: what ``observing`` and ``actions`` do on the host, and checks of a fit."""

from collections.abc import Iterator, Mapping

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from accel_opt.rl.envs.actions import Rescaling, combinations, starts
from accel_opt.rl.envs.device_env import PyTree
from accel_opt.rl.envs.interface import Spaces


class MisfitError(ValueError):
    """An environment breaks the contract of DeviceEnv. The message is a clause that says how."""


def as_array(value: object, name: str) -> jax.Array:
    if value is not None and not isinstance(value, str):
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError, OverflowError):
            pass
    raise MisfitError(f"{name} is of type {type(value).__name__}, which JAX cannot take as an array")


def parts(space: gym.Space, value: PyTree, name: str) -> Iterator[tuple[gym.Space, jax.Array, str]]:
    """The arrays of an observation in the order of flattening, each with its space and name. All must fit."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            raise MisfitError(f"{name} must be a dict with the keys {list(space.spaces)}, as its space is")
        for key, inner in space.spaces.items():
            yield from parts(inner, value[key], f"{name}[{key!r}]")
    elif isinstance(space, Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise MisfitError(f"{name} must be a tuple of {len(space)}, as its space is")
        for index, inner in enumerate(space.spaces):
            yield from parts(inner, value[index], f"{name}[{index}]")
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        array, dtype = as_array(value, name), np.dtype(space.dtype)
        if array.shape != space.shape:
            raise MisfitError(f"{name} has the shape {array.shape}, but its space has {space.shape}")
        kinds = ("bool", "integral", "real floating") if dtype.kind == "f" else ("bool", "integral")
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or not jnp.isdtype(array.dtype, kinds):
            raise MisfitError(f"{name} is {array.dtype}, but its space holds {dtype}")
        yield space, array, name
    else:
        raise MisfitError(f"the space of {name} is {space}, which has no fixed size")


def flatten(space: gym.Space, observation: PyTree, name: str) -> jax.Array:
    """A Box's array as it is. Any other observation as one vector, with its discrete parts one-hot."""
    pieces = []
    for inner, array, _ in parts(space, observation, name):
        if isinstance(inner, Discrete):
            pieces.append(jnp.arange(inner.n) == array.astype(int) - int(inner.start))
        elif isinstance(inner, MultiDiscrete):
            owners = np.repeat(np.arange(inner.nvec.size), inner.nvec.ravel())
            values = np.concatenate([np.arange(n) for n in inner.nvec.ravel()]) + inner.start.ravel()[owners]
            pieces.append(array.ravel()[owners] == values)
        else:
            pieces.append(array.astype(jax.dtypes.canonicalize_dtype(inner.dtype)))
    if isinstance(space, Box):
        return pieces[0]
    return jnp.concatenate([piece.ravel().astype(jnp.float32) for piece in pieces])


def wrapped(space: gym.Space, observation: PyTree) -> list[jax.Array]:
    """For each integer array that is wider than its Box's dtype, whether the cast would change it."""
    return [
        (array.astype(dtype).astype(array.dtype) != array).any()
        for inner, array, _ in parts(space, observation, "step's observation")
        if isinstance(inner, Box) and (dtype := np.dtype(inner.dtype)).kind in "iu" and dtype.itemsize < array.itemsize
    ]


def assemble(space: gym.Space, arrays: Iterator[np.ndarray]) -> PyTree:
    """The arrays that ``parts`` gave, as the observation that a Gymnasium environment would return."""
    if isinstance(space, Dict):
        return {key: assemble(inner, arrays) for key, inner in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(inner, arrays) for inner in space.spaces)
    given = np.asarray(next(arrays))
    array = given.astype(space.dtype)
    if array.dtype.kind in "iu" and (array != given).any():  # The host's own check then refuses it.
        array = given
    return array[()] if isinstance(space, Discrete) else array


def bounds(space: gym.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest values of a space that ``parts`` gave."""
    if isinstance(space, Box):
        return space.low, space.high
    if isinstance(space, Discrete | MultiDiscrete):
        counts = space.n if isinstance(space, Discrete) else space.nvec
        return np.asarray(space.start), np.asarray(space.start + counts - 1)
    return np.asarray(0), np.asarray(1)


def translate(spaces: Spaces, space: gym.Space, action: jax.Array) -> jax.Array:
    """An agent's action as the environment's own, which is in ``space``."""
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if isinstance(space, Discrete):
        return (action + int(space.start)).astype(dtype)
    if isinstance(space, Box):
        rescale = Rescaling.of(space) if spaces.rescales_actions else jnp.asarray
        return jnp.clip(rescale(action.reshape(space.shape)), space.low, space.high).astype(dtype)
    if spaces.factors:
        return (action.reshape(space.shape or ()) + starts(space)).astype(dtype)
    return jnp.asarray(combinations(space), dtype)[action]
