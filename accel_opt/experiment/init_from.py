"""Starts a new run from the parameters and the normalizers of another."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from accel_opt.experiment import fitting
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stored_policy import StoredPolicy
from accel_opt.rl.agents import Agent
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.state import State

#: Where an agent saves the shared variables that are not trained, and that its policy may read.
SHARED = "shared"
# Parameters mean nothing without the statistics that scale their inputs and outputs. Those of rewards may differ.
_NORMALIZERS = {
    "observations": "the normalizer of observations (env.normalize_observations)",
    "values": "the normalizer of values (agent.normalize_values)",
}


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None


def open_source(path: str) -> StoredPolicy:
    with _naming_the_key():
        return StoredPolicy.open(Path(path).expanduser())


def take_over(path: str, agent: Agent) -> State:
    """Set the parameters of an agent that is yet to start. Returns all else that it inherits, as in a checkpoint."""
    source = open_source(path)
    with _naming_the_key():
        _require_fit(source, agent)
    stored = fitting.stored_parameters(source.common)
    for name, param in fitting.named(agent.parameters()).items():
        param.set_value(stored[name].astype(param.dtype))
    kept = tuple(f"{name}/" for name in (SHARED, *agent.moment_shapes))
    return {key: value for key, value in source.common.items() if key.startswith(kept)}


def _require_fit(source: StoredPolicy, agent: Agent) -> None:
    if lines := list(_other_meanings(source.spaces(), agent.spaces, convolves=agent.settings.network.conv != "none")):
        problem = f"the parameters of {source.folder.path} would mean something else in this run:"
        raise ConfigError("\n  ".join([problem, *lines]))
    there, here = fitting.stored_parameters(source.common), fitting.named(agent.parameters())
    stored, wanted = fitting.shapes(there), fitting.shapes(here)
    for name, label in _NORMALIZERS.items():
        if f"{name}/mean" in source.common:
            stored[label] = source.common[f"{name}/mean"].shape
        if name in agent.moment_shapes:
            wanted[label] = agent.moment_shapes[name]
    fix = "Give this run the network and the spaces of that one, or leave init_from out."
    fitting.require_fit(stored, wanted, f"{source.folder.path} does not fit this run's network", fix)


def _other_meanings(there: Spaces, here: Spaces, *, convolves: bool) -> Iterator[str]:
    """How the two runs read the same spaces differently, which shapes need not show. Other spaces are the user's."""
    if there.action_space == here.action_space:
        if there.rescales_actions != here.rescales_actions:
            yield f"its actions are scaled otherwise: set env.rescale_actions={str(there.rescales_actions).lower()}"
        if there.factors != here.factors:
            yield f"its actions are numbered otherwise: set env.factor_actions={str(bool(there.factors)).lower()}"
    if there.observation_space == here.observation_space:
        if not np.array_equal(there.scale.ravel(), here.scale.ravel()):
            yield "its observations are scaled otherwise: give env.scale_parts the value that it has there"
        if convolves and _channels(there) != _channels(here):
            yield "its images have their channels on another axis: give env.channels the value that it has there"
    old, new = ([part.name for part in spaces.parts] for spaces in (there, here))
    if old != new and sorted(old) == sorted(new):
        yield f"the parts of its observations are in the order {old}, and here {new}: restore that order"


def _channels(spaces: Spaces) -> list[str]:
    return [spaces.channels, *(part.channels for part in spaces.parts)]
