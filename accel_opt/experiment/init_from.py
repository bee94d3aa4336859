"""Starts a new run from the parameters and the normalizers of another."""

import collections
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stored_policy import StoredPolicy
from accel_opt.rl.agents import Agent
from accel_opt.rl.state import State

_PARAMETER = re.compile(r"(?P<optimizer>[^:]*)/params/(?P<position>\d+):(?P<name>.*)")
#: Where an agent saves the shared variables that are not trained, and that its policy may read.
SHARED = "shared"
_MOST_LINES = 20
_T = TypeVar("_T")


def open_source(path: str) -> StoredPolicy:
    try:
        return StoredPolicy.open(Path(path).expanduser())
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None


def take_over(path: str, agent: Agent) -> State:
    """Set the parameters of an agent that is yet to start. Returns all else that it inherits, as in a checkpoint."""
    source = open_source(path)
    found = sorted(filter(None, map(_PARAMETER.fullmatch, source.common)), key=lambda key: int(key["position"]))
    there = _by_name((key["name"], source.common[key[0]]) for key in found)
    here = _by_name((param.name or "", param) for param in agent.parameters())
    stored = {name: value.shape for name, value in there.items()}
    wanted = {name: np.shape(param.get_value(borrow=True)) for name, param in here.items()}
    # Parameters mean nothing without the statistics that their inputs were scaled by. Those of rewards come anew.
    label = "the normalizer of observations (env.normalize_observations)"
    if "observations/mean" in source.common:
        stored[label] = source.common["observations/mean"].shape
    if "observations" in agent.moment_shapes:
        wanted[label] = agent.moment_shapes["observations"]
    if lines := list(_misfits(stored, wanted)):
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
        raise ConfigError(
            "\n  ".join([f"init_from: {source.folder.path} does not fit this run's network:", *lines])
            + "\nGive this run the network and the spaces of that one, or leave init_from out."
        )
    for name, param in here.items():
        param.set_value(there[name].astype(param.dtype))
    kept = tuple(f"{name}/" for name in (SHARED, *agent.moment_shapes))
    return {key: value for key, value in source.common.items() if key.startswith(kept)}


def _by_name(pairs: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Those of one name are told apart by their order."""
    named, counts = {}, collections.Counter[str]()
    for name, value in pairs:
        counts[name] += 1
        named[(name or "(unnamed)") + (f" ({counts[name]})" if counts[name] > 1 else "")] = value
    return named


def _misfits(stored: dict[str, tuple[int, ...]], wanted: dict[str, tuple[int, ...]]) -> Iterator[str]:
    for name in wanted | stored:
        if name not in stored:
            yield f"{name} is missing there"
        elif name not in wanted:
            yield f"{name} is extra: this run has none"
        elif stored[name] != wanted[name]:
            yield f"{name} has shape {stored[name]} there, and {wanted[name]} here"
