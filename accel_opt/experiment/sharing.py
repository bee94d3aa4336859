"""Runs that differ only in their seed and in `variable` keys, on one compiled program."""

import contextlib
import functools
import math
import types
from collections.abc import Callable

import jax
import numpy as np

from accel_opt.experiment import placing
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import Config, by_dotted_key
from accel_opt.graph import cpu
from accel_opt.optim.strategies import Single
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.drivers.device import DeviceDriver
from accel_opt.rl.drivers.lockstep import Lane, Lockstep
from accel_opt.rl.envs import device
from accel_opt.rl.group import Group

# No compiled program reads these.
_OUTSIDE = ("seed.", "init_from.", "checkpoint.", "log.", "eval.")
# Beyond this a clip no longer keeps a gradient's square within float32, and the step has another guard.
_LARGEST_CLIP = 1e19


class NotSharedError(Exception):
    """The run needs a program of its own. Nothing in its folder has changed."""


def obstacle(config: Config, ranks: int, *, trusting: bool = False) -> str | None:
    """Why a run can share no program, as a clause that names a key. ``trusting`` is as for the device."""
    if ranks > 1 or config.devices > 1:
        return f"ranks is {ranks}" if ranks > 1 else f"devices is {config.devices}"
    if config.strategy == "async" or not isinstance(config.sync_strategy(1), Single):
        return "sync.accumulate is set" if config.strategy == "auto" else f"strategy is {config.strategy}"
    if config.env.on_device is False:
        return "env.on_device is false"
    why = device.obstacle(config.env, trusting=trusting)
    return why and (why if "env." in why else f"env.id {why}")


def program_of(config: Config) -> dict[str, object]:
    """By dotted key, what must be equal in runs that share one. Of a `variable` key that is only whether it is set."""
    values = by_dotted_key(config.model_dump(mode="json"))
    variable = {f"{name}.{key}" for name in ("agent", "optimizer") for key in getattr(config, name).variable}
    if ":" in config.agent.name or (config.optimizer.grad_norm_clip or math.inf) > _LARGEST_CLIP:
        variable.remove("optimizer.grad_norm_clip")
    return {
        key: "set" if key in variable and value is not None else value
        for key, value in values.items()
        if not f"{key}.".startswith(_OUTSIDE)
    }


def _traced(driver: DeviceDriver) -> tuple[str, list[bytes]]:
    """Its program, with the constants."""
    driver.begin()
    arguments = driver.arguments(np.bool_(True), *driver._plans(0, 1))
    del driver.state
    traced = jax.jit(driver.trace_rounds).trace(*arguments)
    return traced.lower().as_text(), [np.asarray(constant).tobytes() for constant in traced.jaxpr.consts]


class SharedProgram:
    """Its ``place`` is for ``Run``. The first run that it places decides the program.

    Runs of a built-in agent and rule share the graphs too. A user's code may have put the seed anywhere, so there each
    run builds and traces its own, and shares only the compiling, if its program proves to be the same.
    """

    _like: DeviceDriver
    lockstep: Lockstep

    def __init__(self) -> None:
        self._program: dict[str, object] | None = None

    def place(
        self,
        config: Config,
        strategy: Strategy,
        group: Group,
        checkpoint: Checkpoint | None,
        cleanup: contextlib.ExitStack,
        prepare: Callable[[Agent], None],
        *,
        several: bool = False,
    ) -> placing.Placed:
        """The run must take its first state before another is placed, as it does that from the shared variables.

        If ``several`` are waiting, it gets a lane; but not on a CPU, where vmap takes 2 to 10 times as long.
        """
        if why := obstacle(config, group.size) or placing.why_on_host(config, checkpoint, asynchronous=False):
            raise NotSharedError(why)
        if self._program is None:
            self._start(config, strategy, group)
        if program_of(config) != self._program:
            raise NotSharedError("it began with other settings")
        prepare(own := placing.new_agent(config, self._env.spaces, group))
        has_own_code = ":" in config.agent.name or config.optimizer.has_own_rule
        agent = self._verified(own, strategy) if has_own_code else self._in_place_of(own)
        start = checkpoint.steps if checkpoint else 0
        driver = (Lane if several and not cpu.in_use() else DeviceDriver)(agent, start, self._env, self._like)
        return placing.Placed(driver, placing.ON_DEVICE, None)

    def _in_place_of(self, own: Agent) -> Agent:
        agent = self._like.agent.shared_with(own.settings)
        agent.learners.commit(self._untrained)
        for shared, param in zip(agent.parameters(), own.parameters(), strict=True):
            shared.set_value(param.get_value())
        return agent

    def _verified(self, own: Agent, strategy: Strategy) -> Agent:
        own.start(strategy, placing.ON_DEVICE)
        if _traced(DeviceDriver(own, 0, self._env, self._like)) != self._trace:
            raise NotSharedError("your code makes another program for it")
        return own

    @functools.cached_property
    def _trace(self) -> tuple[str, list[bytes]]:
        return _traced(self._like)

    def _start(self, config: Config, strategy: Strategy, group: Group) -> None:
        self._env = device.load(config.env)
        agent = placing.new_agent(config, self._env.spaces, group)
        agent.start(strategy, placing.ON_DEVICE)
        self._untrained = types.SimpleNamespace(**agent.learners.init())
        self._like = DeviceDriver(agent, 0, self._env)
        self.lockstep, self._program = Lockstep(self._like), program_of(config)
