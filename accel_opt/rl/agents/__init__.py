"""The built-in agents. None of them knows its strategy."""

from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.agents.dqn import Dqn
from accel_opt.rl.agents.policy_gradient import A2c, Ppo

__all__ = ["AGENTS", "Agent"]

AGENTS: dict[str, type[Agent]] = {"a2c": A2c, "dqn": Dqn, "ppo": Ppo}
