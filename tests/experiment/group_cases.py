"""What each rank does for test_ranks.py."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from accel_opt.experiment import loop, rank_times
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.metrics import Metrics
from accel_opt.experiment.training import Run
from accel_opt.rl.envs import make_envs
from accel_opt.rl.group import Group
from accel_opt.rl.normalization import Moments, pooled
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.waiting import poll
from tests.envs import Counter
from tests.ranks import message_of
from tests.rl.driving import make


def make_run(name, *overrides):
    config = load_config(name, ["network.hidden=[8]", "env.on_device=false", *overrides])
    return Run(config, name, Path(os.environ["OUT"]) / name)


def case_normalizer(world):
    """100 zeros on one rank and 300 tens on the other, in two rounds."""
    driver = make("Counter", {"name": "a2c"}, {"hidden": []})
    learner, moments = driver.agent.learner, Moments.empty(())
    merge = learner.jit(lambda state, moments, rows: moments.merged(pooled(learner, state, rows, [1, 3])[1]))
    with driver.agent.optimizer:
        for _ in range(2):
            moments = merge(driver.state.learner, moments, [np.zeros(50), np.full(150, 10.0)][world.rank])
    return [float(moments.mean), float(moments.variance), int(moments.seen)]


def case_episodes(world):
    metrics = Metrics(Group(world, world.rank))
    metrics.add({"return_mean": (np.array([10, 20]) * world.rank, np.array([1, 1]) * world.rank)}, slice(None))
    return [metrics.take_row()["return_mean"] for _ in range(2)]


def case_too_few_environments(world):
    return message_of(make_run, "a2c_cartpole", "env.count=1")


def case_uneven_dqn(world):
    run = make_run(
        "dqn_cartpole",
        "env.count=3",
        "agent.prioritized=true",
        "agent.train_every=30",
        "agent.updates=1",
        "total_steps=1500",
        "sync.transport=mpi",
        "sync.sharded=true",
    )
    optimizer = run.agent.optimizer
    return run.train() | {"updates": optimizer.steps, "envs": len(run.driver.envs), "transport": optimizer.transport}


def train_until_signal(run, world, number=signal.SIGTERM):
    play = run.driver.run

    def play_and_signal(steps, rounds):
        if world.rank == 1 and steps >= 192:
            signal.raise_signal(number)
        return play(steps, rounds)

    run.driver.run = play_and_signal
    return run.train()


def case_one_rank_is_told_to_stop(world):
    run = make_run(
        "ppo_cartpole", "env.count=3", "agent.minibatch_size=20", "agent.epochs=1", "env.normalize_rewards=true"
    )
    return train_until_signal(run, world)


def case_one_rank_gets_notice(world):
    run = make_run("a2c_cartpole", "env.count=3", "agent.rollout_steps=32")
    seeds = run.driver.sampler._envs._seeds
    summary = train_until_signal(run, world, signal.SIGUSR1)
    world.barrier()
    checkpoint = run.folder.checkpoints.latest()
    return summary | {"saved": [checkpoint.steps, checkpoint.has(f"rank_{world.rank}")], "seeds": seeds}


def case_slow_environment(world):
    """Rank 1's environment sleeps for 20 ms in each of its 60 steps. The run is judged as a longer one would be."""
    env, step = "env={id: 'tests.envs:Counter-v0', count: 2, on_device: false}", Counter.step
    config = load_config("a2c_cartpole", [env, "network.hidden=[]", "total_steps=120", "eval.episodes=0"])
    run, named_at = Run(config, "", Path(os.environ["OUT"]) / "slow"), []

    def sleepy_step(env, action):
        time.sleep(0.02 * world.rank)
        return step(env, action)

    def warn(text, *values):
        named_at.append([run.steps, text % values])

    with (
        mock.patch.object(Counter, "step", sleepy_step),
        mock.patch.object(loop, "_TIMES_PERIOD", 0.05),
        mock.patch.multiple(rank_times, _STRETCH=0.3, _SLOW_SECONDS=0.1),
        mock.patch.object(rank_times.logger, "warning", warn),
    ):
        return run.train() | {"warnings": named_at, "folder": str(run.folder.path)}


def case_connect(world):
    address = f"ipc://{os.environ['OUT']}/nobody"
    return message_of(Run, load_config("a3c_cartpole", []), "worker", Path(os.environ["OUT"]) / "worker", address)


def case_environment_worker(world):
    """What a worker has started or could start, once its rank has started both MPI and JAX."""
    assert world.device and sys.modules["mpi4py.MPI"].Is_initialized()
    if world.rank:
        group = make_envs(EnvSettings(id="tests.envs:Echo-v0", workers=1), [1])
        with contextlib.closing(group):
            return group.reset()[0, 2:]
    return None


def case_asynchronous(world):
    small = ["total_steps=2000", "eval.episodes=2", "optimizer.statistics=true"]
    runs = [
        make_run("async_dqn_cartpole", *small, "agent.updates=4", "agent.learning_starts=0", "agent.prioritized=true"),
        make_run("async_ppo_cartpole", *small, "agent.epochs=2", "asynchronous.store=server"),
    ]
    return [
        run.train() | {"pushes": run.agent.optimizer.staleness.pushes, "folder": str(run.folder.path)} for run in runs
    ]


def case_pooling(world):
    """Rank 0 plays its first round only once rank 1 has saved in its place."""
    env = "env={id: 'tests.envs:Aim-v0', count: 2, normalize_observations: true, normalize_rewards: true}"
    config = load_config("a3c_cartpole", [env, "total_steps=1500", "log.every_steps=200", "checkpoint.every_steps=100"])
    run = Run(config, "", Path(os.environ["OUT"]) / "pooling")
    play, seen = run.driver.run, []
    learn = run.driver.learn

    def play_later(steps, rounds):
        assert world.rank or poll(run.folder.checkpoints.paths, 60)
        return play(steps, rounds)

    def learn_and_note(rollout, *arguments):
        seen.extend(rollout.observations.ravel().tolist())
        return learn(rollout, *arguments)

    run.driver.run, run.driver.learn = play_later, learn_and_note
    return run.train() | {"seen": seen, "folder": str(run.folder.path)}


def case_one_worker_is_told_to_stop(world):
    return train_until_signal(make_run("a3c_cartpole", "total_steps=1e9"), world)
