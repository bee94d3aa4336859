"""The agents, a file each. None of them knows its strategy or its driver."""

import contextlib
import importlib

from accel_opt.rl.agents.adapter import Adapter
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.settings import AgentSettings

__all__ = ["Agent", "idle_agent", "make_agent"]


def make_agent(settings: AgentSettings, spaces: Spaces, group: Group) -> Agent:
    """The agent named `ppo` is the class `Ppo` in ppo.py."""
    if ":" in (name := settings.agent.name):
        return Adapter(settings, spaces, group)
    return getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())(settings, spaces, group)


def idle_agent(settings: AgentSettings) -> Agent:
    """An agent with a network, but neither environments nor an optimizer."""
    with contextlib.closing(make_envs(settings.env, [0])) as envs:
        return make_agent(settings, envs.spaces, Group(None))
