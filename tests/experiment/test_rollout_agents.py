"""Whole runs of PQN and IMPALA: under each driver and strategy, on two ranks, interrupted, and refused."""

import pytest

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.scoring import score_checkpoint
from accel_opt.experiment.training import Run
from tests import ranks
from tests.experiment.rollout_cases import AGENTS, config, train

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module", params=AGENTS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def whole(name, tmp_path_factory):
    """On the device, and on one rank."""
    return train(config(AGENTS[name]), tmp_path_factory.mktemp(name))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ranks.results(2, "tests.experiment.rollout_cases", OUT=tmp_path_factory.mktemp("runs"))


def test_an_interrupted_run_ends_with_the_same_bits_and_its_policy_loads(name, whole, tmp_path):
    stopped = train(config(AGENTS[name]), tmp_path, lambda row: False)
    assert stopped["status"] == "interrupted" and stopped["params"] != pytest.approx(whole["params"], abs=1e-3)
    assert train(config(AGENTS[name]), tmp_path)["params_sha256"] == whole["params_sha256"]
    assert score_checkpoint(tmp_path, None, None, None)["eval_returns"] == whole["eval_returns"]


def test_an_async_worker_on_the_host_takes_the_same_steps(name, whole, tmp_path):
    worker = train(config(AGENTS[name], {"strategy": "async"}, on_device=False), tmp_path)
    assert whole["on_device"] and worker["params"] == pytest.approx(whole["params"], abs=1e-4)


def test_two_ranks_with_unequal_shares_take_the_same_steps(name, whole, job):
    first, second = (rank[name] for rank in job["trained"])
    assert first["params"] == second["params"] == pytest.approx(whole["params"], abs=1e-4)


def test_minibatches_must_divide_the_environments_of_every_rank(job):
    assert all("agent.minibatches is 3" in message and "multiple of 6" in message for message in job["minibatches"])


@pytest.mark.parametrize(
    ("base", "override", "message"),
    [
        ("pqn_cartpole", "env.id=Pendulum-v1", "pqn needs discrete actions.*Use sac, td3 or ppo"),
        ("pqn_cartpole", "network.recurrent=gru", "network.recurrent. Use ppo"),
        ("pqn_cartpole", "agent.minibatch_size=1e6", "agent.minibatch_size exceeds the batch"),
        ("impala_cartpole", "agent.minibatches=7", "agent.minibatches must divide env.count"),
        ("impala_cartpole", "agent.trace_clip=2", "agent.trace_clip exceeds agent.rho_clip"),
    ],
)
def test_what_an_agent_cannot_do_is_refused(base, override, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        Run(load_config(base, [override]), "run", tmp_path)
