"""Agents on environments whose right answers are known."""

import numpy as np
import pytest

from accel_opt.rl.agents import AGENTS
from accel_opt.rl.envs import make_groups
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import AgentSettings

RAINBOW = {"double": True, "dueling": True, "n_step": 3, "prioritized": True, "categorical": True, "noisy": True}


def make(env, agent, network=None, steps=1000, rate=0.01, strategy="single", **env_options):
    settings = AgentSettings(
        total_steps=steps,
        env={"id": f"tests.envs:{env}-v0", "count": 8} | env_options,
        network={"hidden": [16]} | (network or {}),
        agent=agent,
        optimizer={"learning_rate": rate, "schedule": "linear"},
    )
    sampler = Sampler(make_groups(settings.env, range(settings.env.count)))
    agent = AGENTS[agent["name"]](settings, sampler.spaces, Group(None))
    agent.start(strategy)
    return agent, sampler


def train(agent, sampler):
    settings = agent.settings
    with agent.optimizer:
        for steps in range(0, settings.total_steps, agent.round_length * settings.env.count):
            agent.run_round(sampler, steps)
    return np.mean(evaluate(agent.greedy_policy, settings.env, 0, 96, 10, Group(None)))


@pytest.mark.parametrize(("truncate", "expected"), [(True, 5.5), (False, 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(truncate, expected):
    options = {"name": "a2c", "gamma": 0.9, "rollout_steps": 4}
    agent, sampler = make("Counter", options, {"hidden": []}, kwargs={"truncate": truncate})
    agent.network.value_head.W.set_value(np.float32([[-95 / 3]]))  # V(0) = 100 and V(3) = 5.
    agent.network.value_head.b.set_value(np.float32([100]))
    _, (observations, _, _, _, returns, _) = agent._batch(sampler)
    np.testing.assert_allclose(returns[observations[:, 0] == 2], [expected] * 8, atol=1e-4)


def test_dqn_replay_holds_no_reset_and_the_target_period_is_kept():
    options = {"name": "dqn", "target_period": 501, "train_every": 10, "learning_starts": 0, "gamma": 0.5}
    agent, sampler = make("Counter", options, steps=5016, kwargs={"truncate": True})
    train(agent, sampler)
    assert (agent.target_copies, agent.optimizer.steps) == (10, 501)
    batch = agent.replay.sample(500)
    assert set(zip(batch.observations[:, 0], batch.next_observations[:, 0], strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert (batch.discounts == 0.5).all()


@pytest.mark.parametrize("double", [False, True])
def test_double_dqn_lets_the_online_network_choose(double):
    options = {"name": "dqn", "double": double, "dueling": True, "huber": None}
    agent, _ = make("Counter", options, {"hidden": []})
    for network, advantages, value in [(agent.network, [1, 3], 5), (agent.target, [20, 0], 30)]:
        for param, setting in zip(network.get_params(), [[[0, 0]], advantages, [[0]], [value]], strict=True):
            param.set_value(np.float32(setting))
    priorities, _ = agent.optimizer.optimize([[[0]], [0], [1], [0.5], [[1]], [1]])
    assert priorities[0] == pytest.approx(1 + 0.5 * (20 if double else 40) - 4)  # Q = (4, 6), Q⁻ = (40, 20).


@pytest.mark.device
@pytest.mark.parametrize("options", [{}, RAINBOW], ids=["plain", "rainbow"])
def test_dqn_learns_from_pixels(options):
    agent = {"name": "dqn", "learning_starts": 100, "v_min": -1, "v_max": 2, "atoms": 11} | options
    assert train(*make("Lamps", agent, {"conv": "minatar"}, rate=0.003)) == 1


@pytest.mark.device
@pytest.mark.parametrize("agent", [{"name": "a2c"}, {"name": "ppo", "rollout_steps": 25, "minibatch_size": 64}])
def test_continuous_actions_are_learned(agent):
    # Always aiming at 0 earns 0.5.
    # PPO takes 16 steps on each batch, and at A2C's rate its policy turns deterministic before it is right.
    options = {"rate": 0.002 if agent["name"] == "ppo" else 0.01, "normalize_observations": True}
    assert train(*make("Aim", agent, steps=16_000, normalize_rewards=True, **options)) > 0.85


@pytest.mark.parametrize(
    ("agent", "recurrent"),
    [
        pytest.param({"name": "a2c", "rollout_steps": 6}, "gru", marks=pytest.mark.graphless),
        ({"name": "ppo", "rollout_steps": 10, "minibatch_size": 30}, "lstm"),
        ({"name": "ppo", "rollout_steps": 10, "minibatch_size": 30}, "none"),
    ],
)
def test_only_a_recurrent_policy_recalls_the_cue(agent, recurrent):
    network = {"recurrent": recurrent, "recurrent_size": 16, "shared": True}
    score = train(*make("Recall", agent | {"entropy_coef": 0.01}, network, steps=8000))
    assert score < 0.7 if recurrent == "none" else score == 1


def test_a_replay_beyond_memory_is_refused_with_the_estimate():
    with pytest.raises(MemoryError, match=r"needs 92000\.0 GB.*agent.replay_size"):
        make("Lamps", {"name": "dqn", "replay_size": 10**12}, steps=10**12)


def test_dqn_refuses_continuous_actions():
    with pytest.raises(ValueError, match="dqn needs discrete actions"):
        make("Aim", {"name": "dqn"})


def test_grad_drop_changes_the_trunks_gradient_alone():
    (plain, _), (dropping, sampler) = (
        make("Recall", {"name": "a2c", "grad_drop": on}, {"shared": True}) for on in (False, True)
    )
    _, batch = dropping._batch(sampler)
    pairs = zip(dropping.optimizer.gradients(batch), plain.optimizer.gradients(batch), strict=True)
    assert [np.allclose(ours, theirs, 1e-5, 1e-7) for ours, theirs in pairs] == [False] * 2 + [True] * 4


@pytest.mark.graphless
def test_ppo_logs_the_mean_mask():
    agent, sampler = make("Recall", {"name": "ppo", "rollout_steps": 8, "grad_drop": True}, {"shared": True})
    assert 0.5 <= agent.run_round(sampler, 0)["grad_drop_mask"] < 1


@pytest.mark.graphless
def test_a_reversible_trunk_from_a_config_takes_the_plain_steps():
    def losses(backprop):
        network = {"residual_blocks": 2, "residual_width": 6, "backprop": backprop, "hidden": []}
        agent, sampler = make("Recall", {"name": "dqn", "learning_starts": 0, "train_every": 8}, network)
        assert len(agent.network.get_params()) == 12
        return [agent.run_round(sampler, steps)["loss"] for steps in range(6)]

    assert losses("reversible") == pytest.approx(losses("plain"), rel=1e-3)
