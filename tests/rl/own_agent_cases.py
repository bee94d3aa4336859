"""A user's agent on several ranks."""

import os
from pathlib import Path

import accel_opt as ao
from tests.ranks import message_of

CONFIG = {
    "total_steps": 240,
    "env": {"id": "tests.device_envs:Ledge", "count": 3, "kwargs": {"wind": 0.3}},
    "agent": {"name": "tests.rl.own_parts:Sarsa"},
    "optimizer": {"learning_rate": 0.05},
    "eval": {"episodes": 2},
    "log": {"every_steps": 120},
}


def train(name, overrides, **options):
    return ao.train(CONFIG, overrides, out=Path(os.environ["OUT"], name), **options)


def case_resumed(world):
    """The parameters of a whole run, of its first half, and of that half gone on."""
    runs = [("whole", 240), ("parts", 120), ("parts", 240)]
    return [train(name, {"agent.jitter": 0.1, "total_steps": steps})["params_sha256"] for name, steps in runs]


def case_asynchronous(world):
    return train("async", {"strategy": "async"})["status"]


def case_local_variables(world):
    return message_of(train, "local", {"agent.fault": "local"})
