"""Chooses a run's driver, and makes it with its agent and its environments."""

import contextlib
import dataclasses
from collections.abc import Callable

from accel_opt.experiment.centre import ledger_of
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.optim.strategies import Async
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents import make_agent
from accel_opt.rl.agents.agent import Agent, Placement
from accel_opt.rl.drivers.actor_learner import ActorLearnerDriver
from accel_opt.rl.drivers.device import DeviceDriver
from accel_opt.rl.drivers.driver import Driver
from accel_opt.rl.drivers.host import HostDriver
from accel_opt.rl.envs import device, make_envs
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.memory import require_room_for_round
from accel_opt.rl.replay.choosing import suits_the_host
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.seeds import Stream, derive_seed

ON_DEVICE = Placement(on_device=True, replay_on_host=False)


@dataclasses.dataclass(frozen=True)
class Placed:
    driver: Driver
    placement: Placement
    #: Why `env.on_device: auto` has not taken the device, as a clause.
    why_on_host: str | None


def obstacle(config: Config, *, asynchronous: bool) -> str | None:
    """What keeps a run from the device. Raises if the config insists."""
    found = "async workers push to their store between rounds" if asynchronous else device.obstacle(config.env)
    if found and config.env.on_device is True:
        raise ConfigError(f"env.on_device is true, but {found}. Leave it at auto.")
    return found


def _lags(config: Config, *, asynchronous: bool) -> bool:
    """Whether a run on the host takes the actor-learner driver."""
    if config.env.actor_learner == "auto":
        return config.agent.policy_lag == "preferred" and not asynchronous
    if config.env.actor_learner and asynchronous:
        raise ConfigError("env.actor_learner keeps a lag of exactly one rollout, which a server's worker cannot.")
    return config.env.actor_learner


def why_on_host(config: Config, checkpoint: Checkpoint | None, *, asynchronous: bool) -> str | None:
    """None if the run takes the device. One that goes on from a checkpoint stays where it was."""
    if config.env.on_device is False:
        return "env.on_device is false"
    why = obstacle(config, asynchronous=asynchronous)
    if checkpoint and not checkpoint.manifest["placement"]["on_device"]:
        return why or "the run began there"
    if checkpoint and why:
        raise ConfigError(f"The run began on the device, and cannot go on there: {why}.")
    return why


def new_agent(config: Config, spaces: Spaces, group: Group) -> Agent:
    require_room_for_round(config, spaces, len(group.share(config.env.count)))
    return make_agent(config, spaces, group)


def for_agent(strategy: Async, config: Config, agent: Agent) -> Async:
    """With all that a server and its workers must have alike."""
    return dataclasses.replace(strategy, label=config.label(agent.spaces))._with_ledger(ledger_of(agent))


def place(
    config: Config,
    strategy: Strategy,
    group: Group,
    checkpoint: Checkpoint | None,
    cleanup: contextlib.ExitStack,
    prepare: Callable[[Agent], None] = lambda agent: None,
) -> Placed:
    """Collective. ``prepare`` precedes ``agent.start``."""
    start, earlier = (checkpoint.steps, Placement(**checkpoint.manifest["placement"])) if checkpoint else (0, None)
    asynchronous = group.world is None
    if not (why := why_on_host(config, checkpoint, asynchronous=asynchronous)):
        env = device.load(config.env)
        agent = new_agent(config, env.spaces, group)
        prepare(agent)
        agent.start(strategy, ON_DEVICE)
        return Placed(DeviceDriver(agent, start, env), ON_DEVICE, None)
    kind = ActorLearnerDriver if _lags(config, asynchronous=asynchronous) else HostDriver
    # Where a checkpoint holds no environments, the new ones must not play the run's first episodes again.
    path = [start] if checkpoint and not checkpoint.has("env_0") else []
    seeds = [derive_seed(config.seed, Stream.TRAINING_ENV, n, *path) for n in group.share(config.env.count)]
    sampler = cleanup.enter_context(contextlib.closing(Sampler(make_envs(config.env, seeds))))
    placement = earlier or Placement(on_device=False, replay_on_host=asynchronous or suits_the_host(sampler.spaces))
    agent = new_agent(config, sampler.spaces, group)
    if isinstance(strategy, Async):
        strategy = for_agent(strategy, config, agent)
    prepare(agent)
    agent.start(strategy, placement)
    driver = cleanup.enter_context(contextlib.closing(kind(agent, start, sampler)))
    return Placed(driver, placement, None if config.env.on_device is False else why)
