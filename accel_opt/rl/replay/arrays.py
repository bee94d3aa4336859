"""The store inside an agent's state: pure functions of JAX arrays, for compiled rounds.

All environments advance together, so the ring is in order of time: slot = place · n_envs + environment. The slots
that can be drawn are then always the first so many, and one cursor serves all. A step waits outside the
ring until its n-step window is complete, so sampling only has to read whole transitions.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from accel_opt import _checks, _portions
from accel_opt.rl import keys
from accel_opt.rl.replay import array_tree
from accel_opt.rl.replay.store import (
    LEAST_PRIORITY,
    Array,
    Batch,
    Transitions,
    check_priorities,
    check_shapes,
    ring_length,
)
from accel_opt.rl.state import State

# The columns of a step's scalars. Its action lies between the last two, and only steps that wait have the last.
_REWARD, _DISCOUNT, _ACTION, _ENDED = 0, 1, 2, -1
_RINGS, _WAITING = ("observations", "scalars", "masses"), ("waiting_observations", "waiting_scalars")
_COUNTS = ("cursor", "filled", "largest_priority")


class ArrayState(NamedTuple):
    #: (slot, 2, ...): the observation, and the one that its target bootstraps from.
    observations: jax.Array
    #: A row of float32 for each slot: n-step reward, discount and action.
    scalars: jax.Array
    #: The latest n_step − 1 single steps: (time, environment, 2, ...) and (time, environment, column).
    waiting_observations: jax.Array
    waiting_scalars: jax.Array
    #: The place that is written next.
    cursor: jax.Array
    #: The places that can be drawn. It starts at 1 − n_step, and stops at the ring's length.
    filled: jax.Array
    largest_priority: jax.Array
    #: Over priority^alpha. Under uniform sampling it has no levels.
    tree: array_tree.Tree
    #: It is no constant, so that one program serves any discount.
    gamma: jax.Array
    #: While this is false, nothing is written to the rings.
    writable: jax.Array | None = None

    def locked_unless(self, wanted: jax.Array) -> Self:
        return self._replace(writable=wanted if self.writable is None else wanted & self.writable)

    def unlocked(self, before: Self, wanted: jax.Array) -> Self:
        small = {name: jnp.where(wanted, getattr(self, name), getattr(before, name)) for name in _WAITING + _COUNTS}
        return self._replace(writable=before.writable, **small)  # type: ignore[arg-type]


class ArrayStore:
    """A ``Store`` whose methods can be traced. Donate the state, and its arrays are updated in place.

    Args:
        capacity: Transitions to keep, over all environments.
        alpha: Draws are in proportion to priority^alpha, or uniform if it is None.
    """

    def __init__(
        self,
        *,
        capacity: int,
        observation_shape: tuple[int, ...],
        dtype: DTypeLike = np.float32,
        action_shape: tuple[int, ...] = (),
        action_dtype: DTypeLike = np.int32,
        n_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float | None = None,
    ) -> None:
        self._ring = ring_length(capacity, n_envs, n_step)
        self._size = self._ring * n_envs
        if self._size > 2**30:
            raise ValueError(f"A replay of {capacity} transitions is too large: one rank can index {2**30} at most.")
        self._shape, self._dtype = tuple(observation_shape), jax.dtypes.canonicalize_dtype(np.dtype(dtype))
        self._action_shape, self._action_dtype = tuple(action_shape), np.dtype(action_dtype)
        self._n_envs, self._n_step, self._gamma = n_envs, n_step, np.float32(gamma)
        self._alpha = None if alpha is None else _checks.real("alpha", alpha)

    def bytes_needed(self, steps: int | None = None) -> int:
        """The whole ring is there from the start, so ``steps`` changes nothing."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(self.init)))

    def init(self) -> ArrayState:
        waiting, columns = (self._n_step - 1, self._n_envs), _ACTION + math.prod(self._action_shape)
        return ArrayState(
            observations=jnp.zeros((self._size, 2, *self._shape), self._dtype),
            scalars=jnp.zeros((self._size, columns), jnp.float32),
            waiting_observations=jnp.zeros((*waiting, 2, *self._shape), self._dtype),
            waiting_scalars=jnp.zeros((*waiting, columns + 1), jnp.float32),
            # The blanks that wait at first go to the ring's end, and are overwritten before they could be drawn.
            cursor=jnp.array((1 - self._n_step) % self._ring, jnp.int32),
            filled=jnp.array(1 - self._n_step, jnp.int32),
            largest_priority=jnp.ones((), jnp.float32),
            tree=() if self._alpha is None else array_tree.empty(self._size),
            gamma=jnp.array(self._gamma),
        )

    def add(self, state: ArrayState, transitions: Transitions) -> ArrayState:
        check_shapes(transitions, (len(transitions.observations), self._n_envs), self._shape, self._action_shape)
        given = transitions.observations, transitions.next_observations, transitions.actions
        for column, dtype in zip(given, (self._dtype, self._dtype, self._action_dtype), strict=True):
            if not np.can_cast(column.dtype, dtype, "same_kind"):
                raise TypeError(f"The replay was made for {dtype}, which cannot hold {column.dtype} values.")
        steps = len(transitions.actions)
        observations, scalars = self._packed(transitions, state.gamma)
        if self._n_step > 1:
            observations = jnp.concatenate([state.waiting_observations, observations])
            scalars = jnp.concatenate([state.waiting_scalars, scalars])
            state = state._replace(waiting_observations=observations[steps:], waiting_scalars=scalars[steps:])
            observations, scalars = self._windows(observations, scalars)

        times = np.arange(steps, dtype=np.int32)[-self._ring :]  # Earlier ones would be overwritten at once.
        observations, scalars = observations[-self._ring :], scalars[-self._ring :, :, :_ENDED]
        masses = jnp.full(scalars.shape[:2], self._masses(state.largest_priority))
        if self._n_step > 1:
            real = state.filled + times >= 0
            observations, scalars, masses = (
                _where(real, x, jnp.zeros_like(x)) for x in (observations, scalars, masses)
            )
        state = self._write(state, lax.rem(state.cursor + times, np.int32(self._ring)), observations, scalars, masses)
        return state._replace(
            cursor=lax.rem(state.cursor + steps, np.int32(self._ring)),
            filled=jnp.minimum(state.filled + steps, self._ring),
        )

    def _packed(self, transitions: Transitions, gamma: jax.Array) -> tuple[jax.Array, jax.Array]:
        before, actions, rewards, terminated, truncated, after = transitions
        discounts = jnp.where(terminated, np.float32(0), gamma)
        columns = (rewards, discounts, actions, jnp.logical_or(terminated, truncated))
        return (
            jnp.stack([jnp.asarray(x, self._dtype) for x in (before, after)], axis=2),
            jnp.concatenate([jnp.asarray(x, jnp.float32).reshape(*discounts.shape, -1) for x in columns], axis=2),
        )

    def _windows(self, observations: jax.Array, scalars: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The n-step transitions that start at all but the last n_step − 1 of these single steps."""
        steps = len(scalars) - (self._n_step - 1)
        rewards, discounts, ended = (scalars[:steps, :, column] for column in (_REWARD, _DISCOUNT, _ENDED))
        going, reached = ended == 0, observations[:steps, :, 1]
        for ahead in range(1, self._n_step):
            step = scalars[ahead : ahead + steps]
            rewards = jnp.where(going, rewards + discounts * step[..., _REWARD], rewards)
            discounts = jnp.where(going, discounts * step[..., _DISCOUNT], discounts)
            reached = _where(going, observations[ahead : ahead + steps, :, 1], reached)
            going &= step[..., _ENDED] == 0
        pairs = jnp.stack([observations[:steps, :, 0], reached], axis=2)
        return pairs, jnp.dstack([rewards, discounts, scalars[:steps, :, _ACTION:]])

    def _write(
        self, state: ArrayState, places: jax.Array, observations: jax.Array, scalars: jax.Array, masses: jax.Array
    ) -> ArrayState:
        slots = _at_least_two((places[:, None] * self._n_envs + np.arange(self._n_envs, dtype=np.int32)).ravel())
        write = functools.partial(_written, slots, writable=state.writable)
        return state._replace(
            observations=write(state.observations, observations),
            scalars=write(state.scalars, scalars),
            tree=array_tree.with_leaves(state.tree, write(state.tree[0], masses), slots) if state.tree else (),
        )

    def _masses(self, priorities: jax.Array) -> jax.Array:
        """Bounded, so that no sum overflows in float32 and no ratio vanishes."""
        return jnp.clip(jnp.maximum(priorities, LEAST_PRIORITY) ** (self._alpha or 0.0), 1e-18, 1e18)

    def sample(self, state: ArrayState, key: jax.Array, shape: tuple[int, int], beta: "float | Array") -> Batch:
        key = keys.typed(key)
        if state.tree:
            fractions = jax.random.uniform(key, (len(state.tree), math.prod(shape)), jnp.float32)
            slots, masses = (x.reshape(shape) for x in array_tree.draw(state.tree, fractions))
            weights = (masses.min(axis=-1, keepdims=True) / masses) ** jnp.asarray(beta, jnp.float32)
        else:
            slots, weights = uniform_below(key, shape, state.filled * self._n_envs), jnp.ones(shape, jnp.float32)
        pairs, scalars = (
            ring.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for ring in (state.observations, state.scalars)
        )
        before, after = jnp.unstack(pairs, axis=len(shape))
        actions = scalars[..., _ACTION:].reshape(*shape, *self._action_shape).astype(self._action_dtype)
        return Batch(before, actions, scalars[..., _REWARD], scalars[..., _DISCOUNT], after, weights, slots)

    def chances(self, state: ArrayState, indices: Array) -> jax.Array:
        masses = state.tree[0].at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return masses / (state.tree[-1].sum() / (state.filled * self._n_envs))

    def update_priorities(self, state: ArrayState, indices: Array, priorities: Array) -> ArrayState:
        if not state.tree:
            return state
        check_priorities(indices, priorities)
        slots = _at_least_two(jnp.asarray(indices, jnp.int32).ravel())
        values = _at_least_two(jnp.asarray(priorities, jnp.float32).ravel())
        usable = jnp.isfinite(values) & (slots >= 0) & (slots < state.filled * self._n_envs)
        usable &= True if state.writable is None else state.writable
        leaves = state.tree[0]
        targets = jnp.where(usable, slots, len(leaves))
        # Which of two writes to one place stays is up to the device, but their maximum is not.
        leaves = leaves.at[targets].set(0, mode="drop", wrap_negative_indices=False)
        leaves = leaves.at[targets].max(self._masses(values), mode="drop", wrap_negative_indices=False)
        return state._replace(
            tree=array_tree.with_leaves(state.tree, leaves, jnp.where(usable, slots, 0)),
            largest_priority=jnp.maximum(state.largest_priority, jnp.where(usable, values, 0).max()),
        )

    def cut_short(self, state: ArrayState, env: int) -> ArrayState:
        if self._n_step == 1:
            return state
        return state._replace(waiting_scalars=state.waiting_scalars.at[-1, env, _ENDED].set(1))

    def env_states(self, state: ArrayState) -> Iterator[State]:
        filled = max(int(state.filled), 0)
        arrays = {
            name: np.asarray(ring)[: filled * self._n_envs].reshape(filled, self._n_envs, *ring.shape[1:])
            for name, ring in _rings(state).items()
        }
        arrays |= {name: np.asarray(getattr(state, name)) for name in _WAITING}
        shared = {name: np.full(self._n_envs, getattr(state, name)) for name in _COUNTS}
        arrays = {name: array.swapaxes(0, 1) for name, array in arrays.items()} | shared
        return ({name: array[env, ...] for name, array in arrays.items()} for env in range(self._n_envs))

    def restored(self, envs: Iterable[State]) -> ArrayState:
        """The rings are filled in place, a portion of one environment at a time."""
        state, others = self.init(), list[State]()
        rings = _rings(state)
        for env, stored in zip(range(self._n_envs), envs, strict=True):
            others.append({name: np.asarray(value) for name, value in stored.items() if name not in _RINGS})
            if any(others[-1][name] != others[0][name] for name in ("cursor", "filled")):
                raise ValueError("The stored replay's environments have not all taken the same number of steps.")
            cursor, filled = self._position(int(stored["cursor"]), int(stored["filled"]))
            for name, ring in rings.items():
                _require_shape(stored, name, (max(filled, 0), *ring.shape[1:]))
            for name in _WAITING:
                _require_shape(stored, name, (self._n_step - 1, *getattr(state, name).shape[2:]))
            for span in _portions.of(stored["observations"]):
                slots = np.arange(*span.indices(filled), dtype=np.int32) * self._n_envs + env
                rings = jax.block_until_ready(_with_rows(rings, slots, {name: stored[name][span] for name in rings}))
        waiting = {
            name: jnp.array(np.stack([env[name] for env in others], axis=1), getattr(state, name).dtype)
            for name in _WAITING
        }
        return ArrayState(
            observations=rings["observations"],
            scalars=rings["scalars"],
            **waiting,
            cursor=jnp.array(cursor, jnp.int32),
            filled=jnp.array(filled, jnp.int32),
            largest_priority=jnp.array(max(env["largest_priority"] for env in others), jnp.float32),
            tree=array_tree.build(rings["masses"]) if state.tree else (),
            gamma=state.gamma,
        )

    def _position(self, cursor: int, filled: int) -> tuple[int, int]:
        if 1 - self._n_step <= filled < 0:  # The cursor is among the blanks at the end of a ring that may have grown.
            cursor = filled % self._ring
        if not (
            0 <= cursor < self._ring and filled <= self._ring and filled in (self._ring, cursor, cursor - self._ring)
        ):
            raise ValueError(f"The stored replay does not fit a ring of {self._ring} steps for each environment.")
        return cursor, filled


def _rings(state: ArrayState) -> dict[str, jax.Array]:
    """The arrays that have a row for each slot. Under uniform sampling there are no masses."""
    return dict(zip(_RINGS, (state.observations, state.scalars, *state.tree[:1]), strict=False))


def _written(slots: jax.Array, ring: jax.Array, block: jax.Array, writable: jax.Array | None = None) -> jax.Array:
    rows = block.reshape(-1, *ring.shape[1:]).astype(ring.dtype)
    if writable is not None:
        return ring.at[jnp.where(writable, slots, len(ring))].set(rows, mode="drop", wrap_negative_indices=False)
    return ring.at[slots].set(rows, mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(rings: dict[str, jax.Array], slots: jax.Array, rows: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(functools.partial(_written, _at_least_two(slots)), rings, rows)


def _require_shape(stored: State, name: str, wanted: tuple[int, ...]) -> None:
    if (found := stored[name].shape if name in stored else "none") != wanted:
        raise ValueError(f"The stored replay's {name} must have shape {wanted} for each environment, not {found}.")


def uniform_below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array) -> jax.Array:
    """Integers in [0, limit), from one draw where ``jax.random.randint`` makes three."""
    bits, spare = jax.random.bits(key, (2, *shape), jnp.uint32)
    span = jnp.maximum(limit, 1).astype(jnp.uint32)
    # Bits in the last, partial multiple of the span would favour small results, so those get a second try.
    whole = bits - lax.rem(bits, span) <= -span
    return lax.rem(jnp.where(whole, bits, spare), span).astype(jnp.int32)


def _at_least_two(vector: jax.Array) -> jax.Array:
    """Repeats a lone element, so that a scatter stays one.

    XLA turns a scatter to one index into a dynamic_update_slice, and on a CPU under JAX 0.7.1 that rewrites the whole
    array, though no copy shows in the program. JAX 0.10.2 does not need this.
    """
    return jnp.broadcast_to(vector, (max(len(vector), 2),))


def _where(leading: jax.Array, chosen: jax.Array, otherwise: jax.Array) -> jax.Array:
    """``jnp.where`` for a condition on the leading axes."""
    return jnp.where(jnp.expand_dims(leading, range(leading.ndim, chosen.ndim)), chosen, otherwise)
