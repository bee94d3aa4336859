"""What each rank does for test_ranks_on_device.py."""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

from accel_opt.experiment.training import Run
from accel_opt.sync import world
from tests.optim.uneven_cases import warnings_of
from tests.rl.driving import configure, figures, make, run

SYNCS = {
    "sharded": {"transport": "mpi", "sharded": True},
    "accumulating": {"transport": "shared_memory", "accumulate": 2},
    "xla": {"transport": "xla"},
}
UNEVEN = {"on_device": True, "count": 3, "kwargs": {"wind": 0.3}, "normalize_observations": True}


def a2c(sync, count=3):
    """Its update is a mean over all environments, and so the same on any number of ranks. Adam would hide a sum."""
    sections = {"sync": sync, "optimizer": {"learning_rate": 0.05, "update_method": "sgd"}}
    driver = make(
        "Ledge",
        {"name": "a2c"},
        {"hidden": [4]},
        sections=sections,
        normalize_rewards=True,
        **UNEVEN | {"count": count},
    )
    with driver.agent.optimizer:
        chunks = run(driver, 3) + run(driver, 5)
        driver.agent.commit(driver.state)
        return {
            "transport": driver.agent.optimizer.transport,
            "params": np.hstack([param.get_value().ravel() for param in driver.agent.network.get_params()]).tolist(),
            "updates": int(chunks[-1].updates[-1]),
            "places": [env["game/observations"].tolist() for env in driver.env_states()],
            "returns": figures(chunks)["return_mean"].tolist(),
        }


def case_a2c(world):
    return {name: a2c(sync) for name, sync in SYNCS.items()}


def case_one_program(world):
    """With equal shares. The list has any warning that the sums have left the devices."""
    return warnings_of(lambda: a2c(SYNCS["xla"], 4)["params"])


def case_dqn(world):
    agent = {"name": "dqn", "prioritized": True, "learning_starts": 30, "train_every": 6, "batch_size": 5}
    sections = {"sync": {"transport": "xla", "sharded": True}, "eval": {"episodes": 0}}
    config = configure("Ledge", agent, {"hidden": []}, steps=90, sections=sections, **UNEVEN)
    training = Run(config, "dqn", Path(os.environ["OUT"]) / "dqn")
    return training.train() | {"updates": training.agent.optimizer.steps}


def case_importance(world):
    agent = make("Ledge", {"name": "dqn", "prioritized": True}, {"hidden": []}, **UNEVEN).agent
    chances = np.float32([[1, 4], [9, 36]] if world.rank else [[0.25], [81]])
    with agent.optimizer:
        return np.asarray(agent._reweighed(agent.learner.init(), chances, np.float32(0.5))[1]).tolist()


def endless(out, number=None, **kwargs):
    """With ``number``, the last rank gets that signal from another thread, once its chunks have many rounds."""
    agent = {"name": "ppo", "rollout_steps": 5, "minibatch_size": 8, "epochs": 1}
    sections = {"sync": {"transport": "shared_memory"}, "checkpoint": {"every_steps": 10**12}}
    options = {"on_device": True, "count": 3, "steps": 10**12, "sections": sections, "kwargs": kwargs}
    training = Run(configure("Lottery", agent, {"hidden": []}, **options), "endless", out)
    play, timers = training.driver.run, [threading.Timer(0.01, os.kill, [os.getpid(), number])]

    def play_and_signal(steps, rounds):
        if number and world().rank and rounds > 1 and timers:
            timers.pop().start()
        return play(steps, rounds)

    training.driver.run = play_and_signal
    return training.train()


def case_sigterm(world):
    return endless(Path(os.environ["OUT"]) / "endless", signal.SIGTERM)


if __name__ == "__main__":
    if sys.argv[2] == "kill":
        endless(Path(sys.argv[1]), signal.SIGKILL)
    else:
        endless(Path(sys.argv[1]), loser=float(sys.argv[2]), when=33)
