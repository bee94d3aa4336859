"""The store for images, which a device cannot hold: each frame once, in the host's memory."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from accel_opt import _checks
from accel_opt.rl.replay.host import PrioritizedReplay, Replay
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


class FrameStore:
    """A ``Store`` that holds its transitions itself. Its state is None, and its methods cannot be traced.

    Args:
        capacity: Frames to keep, over all environments. An episode takes one stack more than it has steps.
        alpha: Draws are in proportion to priority^alpha, or uniform if it is None.
        stacked: Whether each observation is the previous one, shifted by a frame along its first axis.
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
        stacked: bool = False,
    ) -> None:
        self._size = n_envs * ring_length(capacity, n_envs, n_step, observation_shape[0] if stacked else 1)
        self._shape, self._dtype, self._stacked = tuple(observation_shape), dtype, stacked
        self._action_shape, self._action_dtype = tuple(action_shape), action_dtype
        self._n_envs, self._n_step, self._gamma = n_envs, n_step, gamma
        self._alpha = None if alpha is None else _checks.real("alpha", alpha)

    @functools.cached_property
    def _replay(self) -> Replay:
        """Made on first use, after the caller has compared ``bytes_needed`` with the memory there is."""
        kind = Replay if self._alpha is None else functools.partial(PrioritizedReplay, alpha=self._alpha)
        replay = kind(
            self._size,
            self._shape,
            dtype=self._dtype,
            action_shape=self._action_shape,
            action_dtype=self._action_dtype,
            n_envs=self._n_envs,
            stacked=self._stacked,
            n_step=self._n_step,
            gamma=self._gamma,
        )
        replay._trusted = True  # No driver spends a step on a reset.
        return replay

    def bytes_needed(self, steps: int | None = None) -> int:
        # Pages that are never written cost nothing, and an episode takes a few frames more than its steps.
        used = self._size if steps is None else min(self._size, 2 * steps)
        kind = Replay if self._alpha is None else PrioritizedReplay
        actions: dict[str, Any] = {"action_shape": self._action_shape, "action_dtype": self._action_dtype}
        return kind.bytes_needed(used, self._shape, dtype=self._dtype, stacked=self._stacked, **actions)

    def init(self) -> None:
        return None

    def add(self, state: None, transitions: Transitions) -> None:
        check_shapes(transitions, (len(transitions.observations), self._n_envs), self._shape, self._action_shape)
        for step in zip(*map(np.asarray, transitions), strict=True):
            self._replay.add(*step)

    def sample(self, state: None, key: jax.Array, shape: tuple[int, int], beta: "float | Array") -> Batch:
        replay = self._replay
        replay._rng = np.random.default_rng(np.asarray(key))
        if isinstance(replay, PrioritizedReplay):
            return replay.sample(shape, beta=float(beta))
        return replay.sample(shape)

    def chances(self, state: None, indices: Array) -> np.ndarray:
        assert isinstance(self._replay, PrioritizedReplay)
        tree = self._replay._tree
        return (tree.weights[np.asarray(indices)] * len(self._replay) / tree.total).astype(np.float32)

    def update_priorities(self, state: None, indices: Array, priorities: Array) -> None:
        if not isinstance(self._replay, PrioritizedReplay):
            return
        check_priorities(indices, priorities)
        slots, values = np.asarray(indices).ravel(), np.asarray(priorities).ravel()
        rising = np.argsort(values)  # Of a repeated index, the last priority stays.
        rising = rising[np.isfinite(values[rising])]
        self._replay.update_priorities(slots[rising], np.maximum(values[rising], LEAST_PRIORITY))

    def cut_short(self, state: None, env: int) -> None:
        self._replay._cut_short(env)

    def env_states(self, state: None) -> Iterator[State]:
        return map(self._replay._env_state, range(self._n_envs))

    def restored(self, envs: Iterable[State]) -> None:
        for env, state in enumerate(envs):
            self._replay._load_env_state(env, state)
