"""Replay that stores each frame once, and builds stacks and n-step returns as it samples.

Each environment has a ring of slots, one frame to a slot. A step's slot holds the newest frame of its
observation, with the action and reward. The slots before it hold the rest of the stack, and those after it the
observations that followed. An episode of T steps with stacks of k frames thus takes T + k slots.
"""

import math
from typing import Any

import numpy as np

from accel_opt import _checks, _portions
from accel_opt.rl.replay.store import Batch, Transitions, check_shapes, ring_length
from accel_opt.rl.replay.sum_tree import SumTree
from accel_opt.rl.state import State


def _unchanged_as(dtype: np.dtype, column: np.ndarray, name: str) -> np.ndarray:
    """The column in that dtype. Floats may be rounded to narrower ones, and any other change is refused."""
    if column.dtype == dtype:
        return column
    if column.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {column.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = column.astype(dtype)
    changed = np.isinf(cast) > np.isinf(column) if dtype.kind == column.dtype.kind == "f" else cast != column
    if np.count_nonzero(changed):
        fix = "Make the replay with their dtype." if name.endswith("observations") else "Check the arguments' order."
        if name == "actions":
            fix = "For continuous actions, make it with action_dtype=np.float32."
        raise ValueError(f"The replay keeps {name} as {dtype}, which cannot hold {column[changed][0]}. {fix}")
    return cast


class Replay:
    """Uniform replay of transitions from ``n_envs`` environments.

    Args:
        capacity: Frames to keep, over all environments.
        observation_shape: With ``stacked``, its first axis runs over frames, oldest first.
        dtype: That of the observations; uint8 for pixels.
        action_shape: That of one action. By default an action is one integer.
        action_dtype: float32 for continuous actions.
        stacked: Whether each observation is the previous one, shifted by a frame.
        seed: A seed or numpy Generator for sampling.
    """

    def __init__(
        self,
        capacity: int,
        observation_shape: tuple[int, ...],
        *,
        dtype: Any = np.float32,
        action_shape: tuple[int, ...] = (),
        action_dtype: Any = np.int32,
        n_envs: int = 1,
        stacked: bool = False,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self._shape, self._n_step = tuple(observation_shape), _checks.count("n_step", n_step)
        self._depth = self._shape[0] if stacked else 1
        self._ring = ring_length(capacity, n_envs, n_step, self._depth)
        size = self._ring * n_envs
        self._frames = np.zeros((size, *self._shape[stacked:]), dtype)
        self._actions, self._rewards = np.zeros((size, *action_shape), action_dtype), np.zeros(size, np.float32)
        self._terminated, self._ended, self._ready = (np.zeros(size, bool) for _ in range(3))
        stored = self._frames, self._actions, self._rewards, self._terminated, self._ended, self._frames
        self._dtypes = [column.dtype for column in stored]
        self._bases = np.arange(n_envs) * self._ring
        #: For each environment: the frames written, and the steps of the current episode.
        self._written, self._age = np.zeros(n_envs, np.intp), np.zeros(n_envs, np.intp)
        self._powers = gamma ** np.arange(n_step + 1)
        self._rng = np.random.default_rng(seed)
        self._count = 0
        #: Whether the steps are known to hold no reset, or ``valid`` marks those.
        self._trusted = False

    @classmethod
    def bytes_needed(
        cls,
        capacity: int,
        observation_shape: tuple[int, ...],
        *,
        dtype: Any = np.float32,
        action_shape: tuple[int, ...] = (),
        action_dtype: Any = np.int32,
        stacked: bool = False,
    ) -> int:
        """The memory of a full replay."""
        frame = math.prod(observation_shape[stacked:]) * np.dtype(dtype).itemsize
        return capacity * (frame + math.prod(action_shape) * np.dtype(action_dtype).itemsize + 7)

    def __len__(self) -> int:
        """The number of transitions that can be drawn."""
        return self._count

    def add(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        next_observations: Any,
        *,
        valid: Any = None,
    ) -> None:
        """One step of every environment. Where an episode ended, pass its true final observation as the next.

        Environments that are False in ``valid`` are left out. Gymnasium's vector environments by default spend
        the step after an episode's end on the reset, and that step must be. Without ``valid``, it is refused.
        """
        n_envs = len(self._bases)
        given = (observations, actions, rewards, terminated, truncated, next_observations)
        columns = list(map(np.asarray, given))
        check_shapes(columns, (n_envs,), self._shape, self._actions.shape[1:])
        if valid is not None and np.shape(valid) != (n_envs,):
            raise ValueError(f"valid must have shape {(n_envs,)}, not {np.shape(valid)}.")
        self._trusted |= valid is not None
        if not self._trusted:
            self._refuse_a_reset(*columns)
        envs: Any = slice(None)
        if valid is not None:
            envs = _unchanged_as(np.dtype(bool), np.asarray(valid), "valid")
            columns = [column[envs] for column in columns]
        observations, actions, rewards, terminated, truncated, next_observations = map(
            _unchanged_as, self._dtypes, columns, Transitions._fields
        )
        stacks, age = (len(actions), self._depth, *self._frames.shape[1:]), self._age[envs] + 1
        if 1 in age.tolist():
            starting = age == 1
            for frames in observations.reshape(stacks)[starting].swapaxes(0, 1):
                self._append(np.arange(n_envs)[envs][starting], frames)
        slots, ended = self._bases[envs] + (self._written[envs] - 1) % self._ring, np.logical_or(terminated, truncated)
        self._actions[slots], self._rewards[slots] = actions, rewards
        self._terminated[slots], self._ended[slots] = terminated, ended
        self._append(envs, next_observations.reshape(stacks)[:, -1])

        if self._n_step > 1:
            back = np.arange(self._n_step)
            complete = (back < age[:, None]) & (ended[:, None] | (back == self._n_step - 1))
            slots = self._shifted(slots[:, None], -back)[complete]
        self._open(slots)
        age[ended] = 0
        self._age[envs] = age

    def _refuse_a_reset(self, *step: np.ndarray) -> None:
        """A caller's resets are steps after every episode or after none, so the first that ends settles it."""
        before, _, rewards, terminated, truncated, after = step
        if not len(envs := np.flatnonzero((self._age == 0) & (self._written > 0))):
            return
        finals = self._observations(self._bases[envs] + (self._written[envs] - 1) % self._ring)
        from_the_end = np.array_equal(before[envs].astype(finals.dtype), finals)
        idle = not (rewards[envs].any() or terminated[envs].any() or truncated[envs].any())
        if from_the_end and idle and not np.array_equal(before[envs], after[envs]):
            raise ValueError(
                f"Environment {envs[0]}'s step starts where its last episode ended and has no reward, as a reset does "
                "in Gymnasium's vector environments. Pass valid=, false for such steps and true for real ones."
            )
        self._trusted = True

    def _append(self, envs: Any, frames: np.ndarray) -> None:
        bases, written = self._bases[envs], self._written[envs]
        slots = bases + written % self._ring
        self._frames[slots] = frames
        # The step whose stack began with the frame just overwritten is lost; those before it already were.
        lost = self._shifted(slots, self._depth - 1) if self._depth > 1 else slots
        if len(lost := lost[self._ready[lost]]):
            self._shut(lost)
        self._written[envs] = written + 1

    def _open(self, slots: np.ndarray) -> None:
        self._ready[slots] = True
        self._count += len(slots)

    def _shut(self, slots: np.ndarray) -> None:
        self._ready[slots] = False
        self._count -= len(slots)

    def _shifted(self, slots: np.ndarray, offsets: Any) -> np.ndarray:
        places = slots % self._ring
        return slots - places + (places + offsets) % self._ring

    def sample(self, size: int | tuple[int, ...]) -> Batch:
        """Transitions drawn with replacement. A size of (steps, rows) suits ``optimize_many``."""
        self._require_some()
        weights, filled = np.ones(size, np.float32), min(self._ring, max(self._written.tolist()))
        places, slots = len(self._bases) * filled, np.empty(0, np.intp)
        while len(slots) < weights.size:  # Some slots hold frames only, so draw more than will be kept.
            draws = self._rng.integers(places, size=int((1.1 * weights.size + 8) * min(places / self._count, 8)))
            if filled < self._ring:
                draws += draws // filled * (self._ring - filled)
            slots = np.concatenate([slots, draws[self._ready[draws]]])
        return self._batch(slots[: weights.size].reshape(weights.shape), weights)

    def _require_some(self) -> None:
        if not self._count:
            raise ValueError("The replay holds no complete transition yet. Add n_step steps or more first.")

    def _batch(self, slots: np.ndarray, weights: np.ndarray) -> Batch:
        steps, rewards, terminated = self._returns(slots)
        discounts = np.where(terminated, np.float32(0), self._powers[steps].astype(np.float32))
        before, after = self._observations(slots), self._observations(self._shifted(slots, steps))
        return Batch(before, self._actions[slots], rewards, discounts, after, weights, slots)

    def _returns(self, slots: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """For each transition: its number of steps, their discounted reward, and whether they end in termination."""
        if self._n_step == 1:
            return 1, self._rewards[slots], self._terminated[slots]
        window = self._shifted(slots[..., None], np.arange(self._n_step))
        ended = self._ended[window]
        counted = ended.cumsum(axis=-1) == ended  # Up to and including the first end.
        rewards = np.where(counted, self._rewards[window], 0) @ self._powers[:-1]
        return counted.sum(axis=-1), rewards.astype(np.float32), (self._terminated[window] & counted).any(axis=-1)

    def _observations(self, slots: np.ndarray) -> np.ndarray:
        stacks = self._shifted(slots[..., None], np.arange(1 - self._depth, 1)) if self._depth > 1 else slots
        return self._frames.take(stacks, axis=0).reshape(*slots.shape, *self._shape)

    def _columns(self) -> dict[str, np.ndarray]:
        names = ("frames", "actions", "rewards", "terminated", "ended", "ready")
        return {name: getattr(self, f"_{name}") for name in names}

    def _env_state(self, env: int) -> State:
        """Views of the part of one environment's ring that has been written."""
        start, written = self._bases[env], int(self._written[env])
        ring = {name: column[start : start + min(written, self._ring)] for name, column in self._columns().items()}
        return ring | {"written": written, "age": int(self._age[env])}

    def _load_env_state(self, env: int, state: State) -> None:
        """Fill a ring that is still empty."""
        start = self._bases[env]
        for name, column in self._columns().items():
            _portions.copy(state[name], column[start:])
        self._written[env], self._age[env] = state["written"], state["age"]
        self._count += int(self._ready[start : start + self._ring].sum())

    def _cut_short(self, env: int) -> None:
        """End the environment's current episode as a time limit would."""
        if age := self._age[env]:
            last = self._bases[env] + (self._written[env] - 2) % self._ring
            self._ended[last], self._age[env] = True, 0
            self._open(self._shifted(last, -np.arange(min(age, self._n_step - 1))))


class PrioritizedReplay(Replay):
    """Draws in proportion to priority^alpha. A new transition gets the largest priority seen so far."""

    def __init__(
        self, capacity: int, observation_shape: tuple[int, ...], *, alpha: float = 0.6, **options: Any
    ) -> None:
        super().__init__(capacity, observation_shape, **options)
        self._alpha, self._largest = _checks.real("alpha", alpha), np.float64(1)
        self._tree = SumTree(len(self._ready))

    @classmethod
    def bytes_needed(cls, capacity: int, observation_shape: tuple[int, ...], **options: Any) -> int:
        return super().bytes_needed(capacity, observation_shape, **options) + 9 * capacity

    def _open(self, slots: np.ndarray) -> None:
        super()._open(slots)
        self._tree.set(slots, float(self._largest**self._alpha))

    def _shut(self, slots: np.ndarray) -> None:
        super()._shut(slots)
        self._tree.set(slots, 0)

    def _columns(self) -> dict[str, np.ndarray]:
        return super()._columns() | {"masses": self._tree.weights}

    def _env_state(self, env: int) -> State:
        return super()._env_state(env) | {"largest": float(self._largest)}

    def _load_env_state(self, env: int, state: State) -> None:
        super()._load_env_state(env, state)
        self._largest = max(self._largest, np.float64(state["largest"]))
        self._tree.sum_again()

    def sample(self, size: int | tuple[int, ...], *, beta: float = 0.4) -> Batch:
        """The weights are probability^−beta, over their maximum in each minibatch (the last axis)."""
        self._require_some()
        fractions = self._rng.random(size)
        slots = self._tree.find(fractions.ravel()).reshape(fractions.shape)
        masses = self._tree.weights[slots]
        return self._batch(slots, ((masses.min(axis=-1, keepdims=True) / masses) ** beta).astype(np.float32))

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Non-finite priorities, as from a skipped step, leave the old ones in place."""
        if np.shape(indices) != np.shape(priorities):
            raise ValueError(f"Got priorities of shape {np.shape(priorities)} for indices of {np.shape(indices)}.")
        indices, priorities = np.ravel(indices), np.ravel(priorities).astype(np.float64)
        if (priorities <= 0).any():
            raise ValueError("Priorities must be positive. Add a small floor to them.")
        usable = np.isfinite(priorities) & self._ready[indices]
        self._largest = priorities[usable].max(initial=self._largest)
        self._tree.set(indices[usable], priorities[usable] ** self._alpha)
