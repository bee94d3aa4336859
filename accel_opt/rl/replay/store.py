"""What an agent asks of a replay, wherever the transitions are kept."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from accel_opt import _checks
from accel_opt.rl.state import State

if TYPE_CHECKING:
    import jax

Array: TypeAlias = "np.ndarray | jax.Array"
S = TypeVar("S")

#: Smaller priorities count as this one, so that every transition can still be drawn and has a finite weight.
LEAST_PRIORITY = 1e-18


class Transitions(NamedTuple):
    """Steps of all environments. Each array begins with the axes (time, environment)."""

    observations: Array
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    #: The true ones, from before any reset.
    next_observations: Array


class Batch(NamedTuple):
    observations: Array
    actions: Array
    #: The discounted sum of k ≤ n_step rewards, ending early with the episode.
    rewards: Array
    #: γᵏ, or 0 if the episode terminated.
    discounts: Array
    next_observations: Array
    #: Importance weights: all 1 under uniform sampling.
    weights: Array
    #: For ``update_priorities``.
    indices: Array


class Store(Protocol[S]):
    """A ring of transitions for each environment, with a state of type ``S``."""

    def bytes_needed(self, steps: int | None = None) -> int:
        """The memory in use once ``steps`` transitions have been added, or when full. Asking allocates nothing."""

    def init(self) -> S: ...

    def add(self, state: S, transitions: Transitions) -> S:
        """Any number of steps. Each can be drawn n_step − 1 steps later at most, with the largest priority seen."""

    def sample(self, state: S, key: "jax.Array", shape: tuple[int, int], beta: "float | Array") -> Batch:
        """(updates, rows) transitions, drawn with replacement by a key's two words, once n_step steps are there.

        Under priorities, the weights are probability^−beta, over their maximum in each minibatch (the last axis).
        """

    def chances(self, state: S, indices: Array) -> Array:
        """Under priorities, how many times as likely as under uniform sampling these are to be drawn.

        Unlike the weights, they can be compared between the stores of several ranks.
        """

    def update_priorities(self, state: S, indices: Array, priorities: Array) -> S:
        """Non-finite priorities leave the old ones in place. An index that is repeated gets the largest of its own."""

    def cut_short(self, state: S, env: int) -> S:
        """End one environment's episode as a time limit would."""

    def env_states(self, state: S) -> Iterator[State]:
        """Views of what has been written for each environment. Let go of them before the state is used again."""

    def restored(self, envs: Iterable[State]) -> S:
        """Undoes ``env_states``, in a store that is still empty. The environments may come from several stores."""


def ring_length(capacity: int, n_envs: int, n_step: int, depth: int = 1) -> int:
    """Each environment's share of the capacity. ``depth`` is the number of frames in an observation."""
    ring = _checks.count("capacity", capacity) // _checks.count("n_envs", n_envs)
    if ring < (least := 2 * (depth + _checks.count("n_step", n_step))):
        raise ValueError(f"A replay of {capacity} frames is too small here: it needs {least * n_envs} or more.")
    return ring


def check_shapes(
    step: Sequence[Array], leading: tuple[int, ...], observation_shape: tuple[int, ...], action_shape: tuple[int, ...]
) -> None:
    """``step`` has the columns of ``Transitions``, behind the ``leading`` axes."""
    shapes = {"observations": observation_shape, "actions": action_shape, "next_observations": observation_shape}
    for name, column in zip(Transitions._fields, step, strict=True):
        if np.shape(column) != (wanted := leading + shapes.get(name, ())):
            raise ValueError(f"{name} must have shape {wanted}, not {np.shape(column)}.")


def check_priorities(indices: Array, priorities: Array) -> None:
    if np.shape(indices) != np.shape(priorities):
        raise ValueError(f"Got priorities of shape {np.shape(priorities)} for indices of {np.shape(indices)}.")
