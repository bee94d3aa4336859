"""Gymnasium's spaces as JSON text, so that a policy can be used where its environment is not installed."""

import json
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def to_description(space: gym.Space, *, bounds: bool = True) -> str:
    """Without ``bounds``, a Box keeps only its least and its greatest. Any rarer space is given as its flat Box."""
    return json.dumps(_data(space, bounds))


def to_space(description: str) -> gym.Space:
    return _space(json.loads(description))


def _data(space: gym.Space, bounds: bool) -> dict[str, Any]:
    if isinstance(space, Dict):  # As pairs, which keep their order and their integer keys.
        pairs = [[key if type(key) is int else str(key), _data(inner, bounds)] for key, inner in space.items()]
        return {"kind": "Dict", "spaces": pairs}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "spaces": [_data(inner, bounds) for inner in space.spaces]}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "shape": list(map(int, space.shape))}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    if not isinstance(space, Box):
        return _data(gym.spaces.flatten_space(space), bounds)
    low, high = space.low, space.high
    if low.size and (not bounds or (low.min() == low.max() and high.min() == high.max())):
        low, high = low.min(), high.max()
    return {"kind": "Box", "low": low.tolist(), "high": high.tolist(), "shape": space.shape, "dtype": dtype}


def _space(data: dict[str, Any]) -> gym.Space:
    match data["kind"]:
        case "Dict":
            return Dict([(key, _space(inner)) for key, inner in data["spaces"]])
        case "Tuple":
            return Tuple(map(_space, data["spaces"]))
        case "Discrete":
            return Discrete(data["n"], start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["shape"][0] if len(data["shape"]) == 1 else data["shape"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
    low, high = (np.full(data["shape"], np.array(data[end], data["dtype"])) for end in ("low", "high"))
    return Box(low, high, dtype=data["dtype"])
