"""Works out from Gymnasium's spaces what arrays an agent sees and gives."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim
from gymnasium.wrappers import FlattenObservation, FrameStackObservation

from accel_opt.rl.envs.actions import Rescaling, combinations, counts
from accel_opt.rl.envs.contract import layers
from accel_opt.rl.envs.descriptions import to_description
from accel_opt.rl.envs.interface import Channels, Part, Spaces
from accel_opt.rl.envs.masks import MASK, has_mask, needed_size, space_with_mask
from accel_opt.rl.settings import EnvSettings

_MOST_COLOURS = 4


@dataclasses.dataclass(frozen=True)
class _Wrapping:
    """What a user's wrappers have made of the observations."""

    #: The parts that were flattened, if they were.
    source: gym.Space | None = None
    #: How many frames are stacked, if any are; and whether that is the last thing done to them.
    frames: int = 0
    stacked: bool = False


_UNWRAPPED = _Wrapping()


def adapt(env: gym.Env, settings: EnvSettings, *, adds_mask: bool = False) -> Spaces:
    """With ``adds_mask``, the environment gives an action mask beside its observations."""
    own = [layer for layer in layers(env) if not type(layer).__module__.startswith(f"{__package__}.")]
    source, frames = None, 0
    for layer, inner in itertools.pairwise(layers(env)):
        if isinstance(layer, FrameStackObservation):
            frames = layer.stack_size * max(frames, 1)
        elif isinstance(layer, FlattenObservation):
            source = Tuple([inner.observation_space] * max(frames, 1))
            break
        elif layer.observation_space is not getattr(inner, "observation_space", None):
            break
    wrapping = _Wrapping(source, frames, bool(own) and isinstance(own[0], FrameStackObservation))
    return describe(env.observation_space, env.action_space, settings, wrapping, adds_mask=adds_mask)


def describe(
    observed: gym.Space,
    actions: gym.Space,
    settings: EnvSettings,
    wrapping: _Wrapping = _UNWRAPPED,
    *,
    adds_mask: bool = False,
) -> Spaces:
    spaces, source = _with_actions(actions, settings), observed if wrapping.source is None else wrapping.source
    if adds_mask:
        observed = space_with_mask(observed, spaces.action_size)
        source = Tuple([source, observed[MASK]])
    flat = _flat(observed)
    parts: tuple[Part, ...] = ()
    masks = has_mask(observed) and settings.mask_actions is not False
    is_bytes = flat.dtype in (np.uint8, np.bool_)
    if isinstance(observed, Dict | Tuple):
        parts = tuple(_parts(observed, spaces if masks else None, settings, wrapping))
        if settings.scale_parts is not False:
            others = (leaf for path, leaf in _leaves(observed) if not (masks and path[0] == MASK))
            is_bytes = all(map(_fits_bytes, others))
    scaled = flat if settings.scale_parts is False else source
    return dataclasses.replace(
        spaces,
        observation_shape=flat.shape,
        observation_dtype="uint8" if is_bytes else "float32",
        observation_scales=tuple(_scale(leaf) for _, leaf in _leaves(scaled)),
        stacked=wrapping.stacked and isinstance(observed, Box),
        channels=_channels(flat.shape, settings, wrapping),
        parts=parts,
        observation_space=to_description(observed, bounds=False),
    )


def _with_actions(actions: gym.Space, settings: EnvSettings) -> Spaces:
    """Its observations are yet to be filled in."""
    factors, rescales = (), False
    if isinstance(actions, Discrete):
        size = int(actions.n)
    elif isinstance(actions, Box):
        size = actions.low.size
        rescales = settings.rescale_actions is not False and not Rescaling.of(actions).is_identity
    elif settings.factor_actions is False:
        size = len(combinations(actions))
    else:
        factors = tuple(counts(actions).ravel().tolist())
        size = sum(factors)
    discrete, description = not isinstance(actions, Box), to_description(actions)
    return Spaces((), "", (), discrete, size, rescales_actions=rescales, factors=factors, action_space=description)


def _flat(space: gym.Space) -> Box:
    with contextlib.suppress(NotImplementedError):
        if isinstance(flat := space if isinstance(space, Box) else gym.spaces.flatten_space(space), Box):
            return flat
    raise ValueError(f"Observations in {space} have no fixed size. Add a wrapper that makes them a Box.")


def _leaves(space: gym.Space, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], gym.Space]]:
    """In the order of flattening, each with its keys and indices."""
    if isinstance(space, Dict | Tuple):
        for key, inner in space.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _leaves(inner, (*path, str(key)))
    else:
        yield path, space


def _parts(space: Dict | Tuple, masked: Spaces | None, settings: EnvSettings, wrapping: _Wrapping) -> Iterator[Part]:
    """``masked`` has the actions that the mask is for, if one is in use."""
    for key, inner in space.items() if isinstance(space, Dict) else enumerate(space.spaces):
        if masked and key == MASK:
            yield from _mask_parts(inner, masked, settings.id, wrapping.frames)
            continue
        for path, leaf in _leaves(inner, (str(key),)):
            shape = tuple(map(int, leaf.shape)) if isinstance(leaf, Box | MultiBinary) else (int(flatdim(leaf)),)
            stacked = wrapping.frames > 0 and len(shape) > 1
            yield Part(".".join(path), shape, _channels(shape, settings, wrapping), stacked=stacked)


def _mask_parts(space: gym.Space, actions: Spaces, env_id: str, frames: int) -> Iterator[Part]:
    """Of a stack of masks, the latest counts."""
    size, fault = actions.action_size, None
    if not actions.discrete:
        fault = "is for a Box of actions, which cannot be masked"
    elif not all(isinstance(leaf, Box | MultiBinary) for _, leaf in _leaves(space)):
        fault = f"must be a MultiBinary or a Box, not {space}"
    elif frames > 1 and isinstance(space, Box) and flatdim(space) == frames * size:
        yield Part(f"earlier_{MASK}s", ((frames - 1) * size,))
    elif flatdim(space) != size:
        fault = f"has {flatdim(space)} entries, and {needed_size(actions)}"
    if fault:
        raise ValueError(f"The action mask of {env_id} {fault}. To train without it, set env.mask_actions=false.")
    yield Part(MASK, (size,), is_mask=True)


def _fits_bytes(leaf: gym.Space) -> bool:
    return isinstance(leaf, Discrete | MultiDiscrete | MultiBinary) or leaf.dtype in (np.uint8, np.bool_)


def _scale(leaf: gym.Space) -> tuple[int, float]:
    is_image = isinstance(leaf, Box) and leaf.dtype == np.uint8 and leaf.high.max() == 255
    return int(flatdim(leaf)), 1 / 255 if is_image else 1.0


def _channels(shape: tuple[int, ...], settings: EnvSettings, wrapping: _Wrapping) -> Channels:
    is_stack = wrapping.stacked or (wrapping.frames and settings.channels != "shorter")
    if len(shape) < 3 or (is_stack and len(shape) == 3):
        return "first"
    if settings.channels in ("first", "last"):
        return settings.channels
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
