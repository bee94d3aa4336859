"""Adapts Gymnasium's spaces to the arrays that an agent sees and gives."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import FlattenObservation, FrameStackObservation

from accel_opt.rl.envs.contract import layers
from accel_opt.rl.envs.interface import Channels, Spaces
from accel_opt.rl.settings import EnvSettings

if TYPE_CHECKING:
    import jax

_Array = TypeVar("_Array", np.ndarray, "jax.Array")
_MOST_COMBINED_ACTIONS = 4096
# Environments write a huge number, such as the largest of their dtype, for "no bound".
_NO_BOUND = 1e9
_MOST_COLOURS = 4

#: From an agent's action to the environment's own.
Translation = Callable[[np.ndarray], np.ndarray | int]


def adapt(env: gym.Env, settings: EnvSettings) -> tuple[Spaces, Translation]:
    """The environment's spaces as an agent sees them, and a function from an agent's action to its own."""
    own = [layer for layer in layers(env) if not type(layer).__module__.startswith(f"{__package__}.")]
    stacked, source, frames = bool(own) and isinstance(own[0], FrameStackObservation), env.observation_space, 0
    for layer, inner in itertools.pairwise(layers(env)):
        if isinstance(layer, FrameStackObservation):
            frames = layer.stack_size * max(frames, 1)
        elif isinstance(layer, FlattenObservation):
            source = Tuple([inner.observation_space] * max(frames, 1))
            break
        elif layer.observation_space is not getattr(inner, "observation_space", None):
            break
    if frames and len(env.observation_space.shape or ()) == 3 and settings.channels == "auto":
        settings = settings.model_copy(update={"channels": "first"})
    spaces = describe(env.observation_space, source, env.action_space, settings, stacked=stacked)
    return spaces, _translation(env.action_space, settings)


def describe(
    observed: gym.Space, source: gym.Space, actions: gym.Space, settings: EnvSettings, *, stacked: bool = False
) -> Spaces:
    """``source`` has the parts that were flattened to ``observed``, or else is the same."""
    if not isinstance(observed, Box):
        raise ValueError(f"Observations in {observed} have no fixed size. Add a wrapper that makes them a Box.")
    if isinstance(actions, Discrete):
        discrete, size = True, int(actions.n)
    elif isinstance(actions, Box):
        discrete, size = False, actions.low.size
    else:
        discrete, size = True, len(combinations(actions))
    return Spaces(
        observation_shape=observed.shape,
        observation_dtype="uint8" if observed.dtype in (np.uint8, np.bool_) else "float32",
        observation_scales=tuple(_scales(observed if settings.scale_parts is False else source)),
        discrete=discrete,
        action_size=size,
        stacked=stacked,
        channels=_channels(observed.shape, settings, stacked=stacked),
        rescales_actions=isinstance(actions, Box) and bool(Rescaling.of(actions, settings)),
    )


def _scales(space: gym.Space) -> Iterator[tuple[int, float]]:
    if isinstance(space, Dict | Tuple):
        for part in space.values() if isinstance(space, Dict) else space.spaces:
            yield from _scales(part)
    else:
        is_image = isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255
        yield gym.spaces.flatdim(space), 1 / 255 if is_image else 1.0


def _channels(shape: tuple[int, ...], settings: EnvSettings, *, stacked: bool) -> Channels:
    if settings.channels in ("first", "last"):
        return settings.channels
    if len(shape) < 3 or (stacked and len(shape) == 3):
        return "first"
    first, middle, last = shape[-3:]
    if settings.channels == "shorter":
        return "last" if last <= first else "first"
    if first == middle != last or "MinAtar" in settings.id:
        return "last"
    if first != middle == last:
        return "first"
    few, many = sorted([first, last])
    if few <= _MOST_COLOURS < many or 4 * few <= min(middle, many):
        return "last" if last == few else "first"
    return "unclear"


class Rescaling(NamedTuple):
    """A Box's action is ``centre + radius * action``, rounded if the Box holds integers."""

    centre: np.ndarray
    radius: np.ndarray
    rounds: bool

    @classmethod
    def of(cls, space: Box, settings: EnvSettings) -> "Rescaling | None":
        """From −1 to 1 an agent's action spans the bounds, and every integer gets an equal share. None if it does."""
        rounds = space.low.dtype.kind != "f"
        low, high = space.low.astype(float) - rounds / 2, space.high.astype(float) + rounds / 2
        has_low, has_high = low > -_NO_BOUND, high < _NO_BOUND
        # Without a second bound it keeps its width, and moves only if it has to.
        low = np.where(has_low & has_high, low, np.minimum(np.maximum(low, -1), high - 2))
        high = np.where(has_low & has_high, high, low + 2)
        if settings.rescale_actions is False or not (rounds or (low != -1).any() or (high != 1).any()):
            return None
        return cls((high + low) / 2, (high - low) / 2, rounds)

    def __call__(self, action: _Array) -> _Array:
        scaled = action * self.radius + self.centre
        return scaled.round() if self.rounds else scaled


def combinations(space: gym.Space) -> np.ndarray:
    """Every action of a MultiDiscrete or MultiBinary, in the order in which an agent numbers them."""
    if isinstance(space, MultiDiscrete | MultiBinary):
        counts, starts = (space.nvec, space.start) if isinstance(space, MultiDiscrete) else (np.full(space.shape, 2), 0)
        if (size := math.prod(counts.ravel().tolist())) <= _MOST_COMBINED_ACTIONS:
            table = np.array(list(np.ndindex(*counts.ravel()))).reshape(size, *counts.shape) + starts
            return table.astype(space.dtype)
    raise ValueError(
        f"The action space {space} is not supported. It must be Discrete, Box, or a MultiDiscrete or MultiBinary "
        f"of at most {_MOST_COMBINED_ACTIONS} combinations."
    )


def _translation(space: gym.Space, settings: EnvSettings) -> Translation:
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda action: int(action) + start
    if isinstance(space, Box):
        low, high, rescale = space.low, space.high, Rescaling.of(space, settings) or np.asarray
        return lambda action: rescale(action.reshape(low.shape)).clip(low, high).astype(low.dtype)
    table = combinations(space)
    return lambda action: table[action].copy()
