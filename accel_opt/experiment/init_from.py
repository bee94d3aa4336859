"""Starts a new run from the parameters and the normalizers of another."""

from pathlib import Path

from accel_opt.experiment import fitting
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stored_policy import StoredPolicy
from accel_opt.rl.agents import Agent
from accel_opt.rl.state import State

#: Where an agent saves the shared variables that are not trained, and that its policy may read.
SHARED = "shared"


def open_source(path: str) -> StoredPolicy:
    try:
        return StoredPolicy.open(Path(path).expanduser())
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None


def take_over(path: str, agent: Agent) -> State:
    """Set the parameters of an agent that is yet to start. Returns all else that it inherits, as in a checkpoint."""
    source = open_source(path)
    there, here = fitting.stored_parameters(source.common), fitting.named(agent.parameters())
    stored, wanted = fitting.shapes(there), fitting.shapes(here)
    # Parameters mean nothing without the statistics that their inputs were scaled by. Those of rewards come anew.
    label = "the normalizer of observations (env.normalize_observations)"
    if "observations/mean" in source.common:
        stored[label] = source.common["observations/mean"].shape
    if "observations" in agent.moment_shapes:
        wanted[label] = agent.moment_shapes["observations"]
    fix = "Give this run the network and the spaces of that one, or leave init_from out."
    fitting.require_fit(stored, wanted, f"init_from: {source.folder.path} does not fit this run's network", fix)
    for name, param in here.items():
        param.set_value(there[name].astype(param.dtype))
    kept = tuple(f"{name}/" for name in (SHARED, *agent.moment_shapes))
    return {key: value for key, value in source.common.items() if key.startswith(kept)}
