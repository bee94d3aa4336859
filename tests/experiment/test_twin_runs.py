"""Whole runs of SAC and TD3: on two ranks, interrupted, scored again, and refused."""

import sys

import numpy as np
import pytest

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.scoring import score_checkpoint
from accel_opt.experiment.training import Run
from tests import ranks
from tests.experiment.twin_cases import train
from tests.rl.twin_reference import data, updated

pytestmark = pytest.mark.graphless
COUNTER = "env.id=tests.rl.continuous_envs:Counter"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ranks.results(2, "tests.experiment.twin_cases", OUT=tmp_path_factory.mktemp("runs"))


def test_two_ranks_with_unequal_shares_make_the_updates_of_the_whole_batch(job):
    first, second = job["updates"]
    expected, _, _ = updated("sac", {name: np.float32(value) for name, value in first["start"].items()}, data()[1])
    assert first["end"] == second["end"] != first["start"]
    for name, value in expected.items():
        np.testing.assert_allclose(first["end"][name], value, atol=1e-5)


def test_the_replicas_of_a_learner_that_does_not_act_are_compared_too(job):
    assert all("rank 1 differs in 0:critic1.dense0.W" in rank["drifted"] for rank in job["updates"])


def test_td3_resumes_bit_for_bit_on_two_ranks(job):
    whole, cut, resumed = job["resumed"][0]
    assert cut["status"] == "interrupted" and cut["params_sha256"] != whole["params_sha256"] == resumed["params_sha256"]


def test_sac_resumes_bit_for_bit_on_the_device_and_its_policy_loads(tmp_path):
    rows, cut = [], tmp_path / "cut"
    whole = train("sac", tmp_path / "whole", rows.append)
    assert whole["on_device"] and rows[-1]["updates"] == 24 and rows[-1]["temperature"] < rows[0]["temperature"]
    assert train("sac", cut, lambda row: False)["status"] == "interrupted"
    assert train("sac", cut)["params_sha256"] == whole["params_sha256"]
    assert score_checkpoint(cut, None, None, None)["eval_returns"] == whole["eval_returns"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=CartPole-v1"], "sac needs continuous actions.*Use dqn, pqn or ppo"),
        ([COUNTER, "env.kwargs.high=1e30"], "sac needs bounded actions.*use ppo"),
        (["env.rescale_actions=false"], "would not span the actions of Pendulum-v1"),
        (["strategy=async"], "several learners.*Use strategy sync, or ppo"),
        (["network.recurrent=gru"], "are for a2c, acktr and ppo, not sac"),
        (["env.normalize_rewards=true"], "are for a2c, acktr and ppo, not sac"),
        (["network.hidden=[]"], "network.hidden needs a layer"),
        (["agent.target_entropy=1"], "agent.target_entropy is 1.*only 0.693"),
        (
            ["optimizer.groups=[{params: ['trunk.*'], frozen: true}]"],
            "matches no parameter.*actor.*critic2.*temperature",
        ),
    ],
)
def test_what_they_cannot_do_is_refused(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        Run(load_config("sac_pendulum", overrides), "run", tmp_path)


def test_without_mujoco_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ConfigError, match=r"HalfCheetah-v5.*pip install.*\[mujoco\]"):
        Run(load_config("sac_pendulum", ["env.id=HalfCheetah-v5"]), "run", tmp_path)
