"""The built-in agents. None of them knows its strategy or its driver."""

import contextlib

from accel_opt.rl.agents.a2c import A2c
from accel_opt.rl.agents.acktr import Acktr
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.agents.dqn import Dqn
from accel_opt.rl.agents.ppo import Ppo
from accel_opt.rl.envs import make_groups
from accel_opt.rl.group import Group
from accel_opt.rl.settings import AgentSettings

__all__ = ["AGENTS", "Agent", "idle_agent"]

AGENTS: dict[str, type[Agent]] = {"a2c": A2c, "acktr": Acktr, "dqn": Dqn, "ppo": Ppo}


def idle_agent(settings: AgentSettings) -> Agent:
    """An agent with a network, but neither environments nor an optimizer."""
    with contextlib.closing(make_groups(settings.env, [0])[0]) as envs:
        return AGENTS[settings.agent.name](settings, envs.spaces, Group(None))
