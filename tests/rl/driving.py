"""Makes an agent under either driver, and runs it without a run's folder."""

import contextlib

import jax
import numpy as np
import pytest

from accel_opt.experiment.config import Config
from accel_opt.experiment.placing import place
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.group import Group
from accel_opt.sync import world

ON_DEVICE = pytest.param(True, id="device", marks=pytest.mark.device)
#: The graphs are the same under both drivers, so one of them is enough for the second graph library.
both_drivers = pytest.mark.parametrize(
    "on_device", [pytest.param(False, id="host", marks=pytest.mark.graphless), ON_DEVICE]
)


def configure(env, agent, network=None, *, on_device=False, steps=1000, rate=0.01, sections=None, **env_options):
    """``env`` is a whole id, or a name in envs.py and device_envs.py."""
    if ":" not in env:
        env = f"tests.device_envs:{env}" if on_device else f"tests.envs:{env}-v0"
    settings = {
        "total_steps": steps,
        "env": {"id": env, "count": 8, "on_device": on_device} | env_options,
        "network": {"hidden": [16]} | (network or {}),
        "agent": agent,
        "optimizer": {"learning_rate": rate, "schedule": "linear"},
    }
    return Config.model_validate(settings | (sections or {}))


def make(*arguments, **options):
    """A driver that is ready for its first round. Under mpirun this is collective."""
    config, everyone = configure(*arguments, **options), world()
    strategy = config.sync_strategy(everyone.size)
    strategy._prepare(everyone)
    driver = place(config, strategy, Group(everyone, everyone.rank), None, contextlib.ExitStack()).driver
    driver.begin()
    return driver


def first_plan(agent):
    return agent.hyperparameters | {name: value[0] for name, value in agent.plan(*np.zeros((2, 1), int)).items()}


def run(driver, rounds):
    """The chunks of so many more rounds: one on the device, and one for each round on the host."""
    lengths = [rounds] if driver.agent.settings.env.on_device else [1] * rounds
    return [driver.run(driver.own_steps, length) for length in lengths]


def figures(chunks):
    """By name, an array of the totals and the counts of each round."""
    names = {name for chunk in chunks for name in chunk.figures}
    return {name: np.hstack([chunk.figures.get(name, np.zeros((2, 1))) for chunk in chunks]) for name in names}


def train(driver):
    """The greedy policy's mean score at the end."""
    agent, settings = driver.agent, driver.agent.settings
    with agent.learners:
        run(driver, -(-settings.total_steps // driver.steps_per_round))
        agent.commit(driver.state)
    return np.mean(evaluate(agent.greedy_policy, settings.env, 0, 96, 10, Group(None)))


def everything(driver):
    """All that a checkpoint would hold, as copies."""
    return jax.tree.map(np.array, [driver.common_state(), *driver.env_states()])


def watch_batches(agent):
    """A list that each round of a policy-gradient agent adds its batch to, from inside the compiled code."""
    batches, batch = [], agent.batch

    def watched(*arguments):
        state, made = batch(*arguments)
        jax.debug.callback(lambda made: batches.append(jax.tree.map(np.array, made)), made)
        return state, made

    agent.batch = watched
    return batches
