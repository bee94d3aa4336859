"""From an agent's actions to an environment's own."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from accel_opt.rl.envs.descriptions import to_space
from accel_opt.rl.envs.interface import Spaces

if TYPE_CHECKING:
    import jax

_Array = TypeVar("_Array", np.ndarray, "jax.Array")
_MOST_COMBINED_ACTIONS = 4096
# Environments write a huge number, such as the largest of their dtype, for "no bound".
_NO_BOUND = 1e9


class Rescaling(NamedTuple):
    """A Box's action is ``centre + radius * action``, rounded if the Box holds integers."""

    centre: np.ndarray
    radius: np.ndarray
    rounds: bool

    @classmethod
    def of(cls, space: Box) -> "Rescaling":
        """From −1 to 1 an agent's action spans the bounds, and every integer gets an equal share."""
        rounds = space.low.dtype.kind != "f"
        low, high = space.low.astype(float) - rounds / 2, space.high.astype(float) + rounds / 2
        has_low, has_high = low > -_NO_BOUND, high < _NO_BOUND
        # Without a second bound it keeps its width, and moves only if it has to.
        low = np.where(has_low & has_high, low, np.minimum(np.maximum(low, -1), high - 2))
        high = np.where(has_low & has_high, high, low + 2)
        return cls((high + low) / 2, (high - low) / 2, rounds)

    @property
    def is_identity(self) -> bool:
        return not (self.rounds or self.centre.any() or (self.radius != 1).any())

    def __call__(self, action: _Array) -> _Array:
        scaled = action * self.radius + self.centre
        return scaled.round() if self.rounds else scaled


def counts(space: gym.Space) -> np.ndarray:
    """How many options each entry of a MultiDiscrete or MultiBinary has."""
    if not isinstance(space, MultiDiscrete | MultiBinary):
        raise ValueError(
            f"The action space {space} is not supported. It must be Discrete, MultiDiscrete, MultiBinary or Box."
        )
    return space.nvec if isinstance(space, MultiDiscrete) else np.full(space.shape, 2)


def starts(space: gym.Space) -> np.ndarray:
    """The first option of each."""
    return space.start if isinstance(space, MultiDiscrete) else np.zeros_like(counts(space))


def combinations(space: gym.Space) -> np.ndarray:
    """Every action of such a space, in the order in which an agent without factors numbers them."""
    options = counts(space)
    if (size := math.prod(options.ravel().tolist())) > _MOST_COMBINED_ACTIONS:
        raise ValueError(
            f"The action space {space} has more than {_MOST_COMBINED_ACTIONS} combinations. "
            "Set env.factor_actions=true, so that each entry is chosen by itself."
        )
    table = np.array(list(np.ndindex(*options.ravel()))).reshape(size, *options.shape) + starts(space)
    return table.astype(space.dtype)


def translation(spaces: Spaces) -> Callable[[np.ndarray], np.ndarray | int]:
    """A function from one action of an agent's to the environment's own."""
    space = to_space(spaces.action_space)
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda action: int(action) + start
    if isinstance(space, Box):
        low, high, rescale = space.low, space.high, Rescaling.of(space) if spaces.rescales_actions else np.asarray
        return lambda action: rescale(action.reshape(low.shape)).clip(low, high).astype(low.dtype)
    if spaces.factors:
        first = starts(space)
        return lambda action: (action.reshape(first.shape) + first).astype(space.dtype)
    table = combinations(space)
    return lambda action: table[action].copy()
