"""Async runs, local and served, in one process. test_ranks.py has those of several ranks."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.scoring import score_checkpoint
from accel_opt.experiment.serving import ServedRun
from accel_opt.experiment.training import Run

pytestmark = pytest.mark.graphless
SMALL = ["env={id: 'tests.envs:Counter-v0', count: 2, normalize_observations: true}", "network.hidden=[4]"]
DQN = "agent={name: dqn, learning_starts: 60, train_every: 6, n_step: 1, updates: 1, target_period: 1000}"


def config(steps, *overrides):
    return load_config(
        "async_dqn_cartpole", [*SMALL, DQN, f"total_steps={steps}", "log.every_steps=30", "eval.episodes=1", *overrides]
    )


def replay_size(run):
    return len(run.agent.replay._replay)


def assert_whole(folder, steps):
    """Episodes have three steps, which show 0, 1 and 2."""
    team = folder.checkpoints.latest().read("team")
    assert sum(row["episodes"] for row in folder.rows()) == steps // 3 and folder.rows()[-1]["steps"] == steps
    assert team["observations/count"] == steps
    np.testing.assert_allclose([team["observations/mean"], team["observations/variance"]], [[1], [2 / 3]], rtol=1e-6)


def test_a_resumed_worker_has_its_replay_and_its_target_network(tmp_path):
    first = Run(config(90), "", tmp_path)
    first.train()
    second = Run(config(120), "", tmp_path)
    assert replay_size(second) == replay_size(first) == 90
    targets = [run.agent.common_state(run.driver.state)["target/0"] for run in (first, second)]
    np.testing.assert_array_equal(*targets)
    second.train()
    assert second.agent.optimizer.steps == first.agent.optimizer.steps + 5
    assert_whole(second.folder, 120)


@contextlib.contextmanager
def served(steps):
    run = ServedRun(config(steps, "eval.every_steps=60"), "", Path("server"), "tcp://127.0.0.1:0", None)
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(run.serve)
        try:
            yield run
            ending.result(60)
        finally:
            run._server.stop()


def test_a_server_keeps_the_log_and_a_whole_policy_and_its_workers_their_replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with served(90) as server:
        first = Run(config(90), "dqn", None, server.address)
        first.train()
    assert_whole(server.folder, 90)
    assert score_checkpoint(server.folder.path, None, None, None)["eval_returns"] == [3]
    best = score_checkpoint(server.folder.path, None, None, None, which="best")
    assert best["steps"] == server.folder.summary()["best_steps"] >= 60
    assert best["eval_return_mean"] == server.folder.rows()[-1]["eval_return_mean"] == 3
    with served(120) as server:
        second = Run(config(120), "dqn", None, server.address)
        assert (second.folder.path, replay_size(second)) == (first.folder.path, 90)
        second.train()
    assert_whole(server.folder, 120)

    shutil.rmtree("server")
    with served(120) as server:
        with pytest.raises(ConfigError, match="ahead of the server's"):
            Run(config(120), "dqn", first.folder.path, server.address)
        third = Run(config(120), "dqn", None, server.address)
        assert third.folder.path != first.folder.path and replay_size(third) == 0
        third.train()
