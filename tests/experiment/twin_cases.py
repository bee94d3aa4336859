"""What each rank does for test_twin_runs.py."""

import functools
import os
from pathlib import Path

import jax
import numpy as np

from accel_opt.experiment.training import Run
from tests.ranks import message_of
from tests.rl.driving import configure, first_plan, make
from tests.rl.twin_reference import ADAM, AGENTS, ROWS, UPDATES, data

DRIFT = "tests.rl.continuous_envs:Drift"


def train(name, out, callback=None, **sections):
    agent = {"name": name, "learning_starts": 21, "batch_size": 5, "prioritized": True, "train_every": 3}
    sections = {"log": {"every_steps": 33}, "eval": {"episodes": 1}} | sections
    env = {"on_device": name == "sac", "count": 3, "normalize_observations": True}
    return Run(configure(DRIFT, agent, {"hidden": [4]}, steps=90, sections=sections, **env), name, out).train(
        callback=callback
    )


def case_updates(world):
    """SAC's, on unequal shares of the same minibatches. Then one rank's critics drift."""
    sync = {"sharded": True, "check_every": 100}
    agent = make(DRIFT, AGENTS["sac"], {"hidden": [5]}, sections={"optimizer": ADAM, "sync": sync}).agent
    rows, (batch, noise) = np.array(agent.group.share(ROWS)), data()
    given = jax.tree.map(lambda column: column[:, rows], batch), noise[:, :, rows], np.ones(UPDATES, bool)
    plan = first_plan(agent)
    updates = agent.learner.jit(lambda state: jax.lax.scan(functools.partial(agent.update, plan), state, given)[0])

    def parameters():
        return {param.name: param.get_value().tolist() for param in agent.parameters()}

    with agent.learners:
        start, state = parameters(), updates(agent.init()._replace(replay=None))
        agent.commit(state)
        drifted = state._replace(critic=state.critic._replace(params=state.critic.params.at[0].add(world.rank)))
        return {
            "start": start,
            "end": parameters(),
            "drifted": message_of(agent.learners.check, drifted, 0, 100, 0),
        }


def case_resumed(world):
    out = Path(os.environ["OUT"])
    return [train("td3", out / "whole"), train("td3", out / "cut", lambda row: False), train("td3", out / "cut")]
