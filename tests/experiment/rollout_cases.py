"""What each rank does for test_rollout_agents.py."""

import os
from pathlib import Path

import numpy as np

from accel_opt.experiment.training import Run
from tests.ranks import message_of
from tests.rl.driving import configure

# An update is a mean over all environments, and so the same on any number of ranks. Adam would hide a sum.
AGENTS = {
    "pqn": {"name": "pqn", "rollout_steps": 7, "minibatch_size": 21, "epsilon_steps": 60, "epsilon_end": 0.3},
    "impala": {"name": "impala", "rollout_steps": 7},
}
SECTIONS = {
    "optimizer": {"learning_rate": 0.05, "update_method": "sgd", "schedule": "linear"},
    "log": {"every_steps": 21},
    "eval": {"episodes": 2},
}


def config(agent, sections=None, **env):
    env = {"on_device": True, "count": 3, "normalize_observations": True, "normalize_rewards": True} | env
    sections = SECTIONS | (sections or {})
    return configure("tests.device_envs:Ledge", agent, {"hidden": [4]}, steps=126, sections=sections, **env)


def train(config, out, callback=None):
    """The summary, with the parameters."""
    run = Run(config, "run", out)
    summary = run.train(callback=callback)
    return summary | {
        "params": np.hstack([param.get_value().ravel() for param in run.agent.network.get_params()]).tolist()
    }


def case_trained(world):
    return {name: train(config(agent), Path(os.environ["OUT"]) / name) for name, agent in AGENTS.items()}


def case_minibatches(world):
    return message_of(train, config(AGENTS["impala"] | {"minibatches": 3}), Path(os.environ["OUT"]) / "refused")
