"""Agents on environments whose right answers are known, under both drivers."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from accel_opt.rl.agents import rollout_agent
from tests.rl.driving import both_drivers, figures, make, run, train, watch_batches

RAINBOW = {"double": True, "dueling": True, "n_step": 3, "prioritized": True, "categorical": True, "noisy": True}


def sample(driver, rows):
    batch = driver.agent.replay.sample(driver.state.replay, jax.random.PRNGKey(0), (1, rows), 1.0)
    return jax.tree.map(lambda column: np.asarray(column)[0], batch)


@both_drivers
@pytest.mark.parametrize(("truncate", "expected", "on_cpu"), [(True, 5.5, True), (False, 1, True), (True, 5.5, False)])
def test_a_time_limit_bootstraps_from_the_final_observation(on_device, truncate, expected, on_cpu, monkeypatch):
    monkeypatch.setattr(rollout_agent, "cpu", SimpleNamespace(in_use=lambda: on_cpu))  # A GPU has its own way.
    options = {"name": "a2c", "gamma": 0.9, "rollout_steps": 4}
    driver = make("Counter", options, {"hidden": []}, on_device=on_device, kwargs={"truncate": truncate})
    driver.agent.network.value_head.W.set_value(np.float32([[-95 / 3]]))  # V(0) = 100 and V(3) = 5.
    driver.agent.network.value_head.b.set_value(np.float32([100]))
    driver.begin()
    batches = watch_batches(driver.agent)
    run(driver, 1)
    [batch] = batches
    np.testing.assert_allclose(batch.returns[batch.observations[:, 0] == 2], [expected] * 8, atol=1e-4)


@pytest.mark.graphless
@both_drivers
@pytest.mark.parametrize(("truncate", "expected"), [(True, [6.355, 5.95, 5.5]), (False, [2.71, 1.9, 1])])
def test_n_step_replay_bootstraps_from_the_final_observation(on_device, truncate, expected):
    options = {"name": "dqn", "gamma": 0.9, "n_step": 3, "train_every": 16}
    driver = make("Counter", options, {"hidden": []}, on_device=on_device, kwargs={"truncate": truncate})
    run(driver, 6)
    batch = sample(driver, 200)
    targets = batch.rewards + batch.discounts * (100 - 95 / 3 * batch.next_observations[:, 0])
    assert set(batch.observations[:, 0]) == {0, 1, 2}
    np.testing.assert_allclose(targets, np.take(expected, batch.observations[:, 0].astype(int)), atol=1e-4)


@both_drivers
def test_dqn_replay_holds_no_reset_and_the_target_period_is_kept(on_device):
    options = {"name": "dqn", "target_period": 501, "train_every": 10, "learning_starts": 0, "gamma": 0.5}
    driver = make("Counter", options, on_device=on_device, steps=5016, kwargs={"truncate": True})
    agent, targets = driver.agent, []
    for _ in range(5016 // 8):
        [chunk] = run(driver, 1)
        targets.append(np.array(agent.learner.get_values(driver.state.learner, agent.target.get_params())[-1]))
    copies = sum((before != after).any() for before, after in itertools.pairwise(targets))
    assert (copies, chunk.updates[-1]) == (10, 501)
    batch = sample(driver, 500)
    assert set(zip(batch.observations[:, 0], batch.next_observations[:, 0], strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert (batch.discounts == 0.5).all()


@pytest.mark.parametrize("double", [False, True])
def test_double_dqn_lets_the_online_network_choose(double):
    options = {"name": "dqn", "double": double, "dueling": True, "huber": None}
    agent = make("Counter", options, {"hidden": []}).agent
    for network, advantages, value in [(agent.network, [1, 3], 5), (agent.target, [20, 0], 30)]:
        for param, setting in zip(network.get_params(), [[[0, 0]], advantages, [[0]], [value]], strict=True):
            param.set_value(np.float32(setting))
    priorities, *_ = agent.optimizer.optimize([[[0]], [0], [1], [0.5], [[1]], [1]])
    assert priorities[0] == pytest.approx(1 + 0.5 * (20 if double else 40) - 4)  # Q = (4, 6), Q⁻ = (40, 20).


@pytest.mark.device
@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({}, False),
        pytest.param(RAINBOW, False, marks=pytest.mark.aesara),
        pytest.param(RAINBOW, True, marks=pytest.mark.graphless),
    ],
    ids=["plain", "rainbow", "on-device"],
)
def test_dqn_learns_from_pixels(options, on_device):
    agent = {"name": "dqn", "learning_starts": 100, "v_min": -1, "v_max": 2, "atoms": 11} | options
    assert train(make("Lamps", agent, {"conv": "minatar"}, on_device=on_device, rate=0.003)) == 1


@pytest.mark.device
@both_drivers
@pytest.mark.parametrize("agent", [{"name": "a2c"}, {"name": "ppo", "rollout_steps": 25, "minibatch_size": 64}])
def test_continuous_actions_are_learned(agent, on_device):
    # Always aiming at 0 earns 0.5.
    # PPO takes 16 steps on each batch, and at A2C's rate its policy turns deterministic before it is right.
    options = {"rate": 0.002 if agent["name"] == "ppo" else 0.01, "normalize_observations": True}
    assert train(make("Aim", agent, on_device=on_device, steps=16_000, normalize_rewards=True, **options)) > 0.85


@pytest.mark.parametrize(
    ("agent", "recurrent", "on_device"),
    [
        pytest.param({"name": "a2c", "rollout_steps": 6}, "gru", False, marks=pytest.mark.graphless),
        pytest.param(
            {"name": "ppo", "rollout_steps": 10, "minibatch_size": 30}, "lstm", False, marks=pytest.mark.aesara
        ),
        pytest.param(
            {"name": "ppo", "rollout_steps": 10, "minibatch_size": 30},
            "lstm",
            True,
            marks=[pytest.mark.device, pytest.mark.graphless],
        ),
        ({"name": "ppo", "rollout_steps": 10, "minibatch_size": 30}, "none", False),
    ],
)
def test_only_a_recurrent_policy_recalls_the_cue(agent, recurrent, on_device):
    network = {"recurrent": recurrent, "recurrent_size": 16, "shared": True}
    score = train(make("Recall", agent | {"entropy_coef": 0.01}, network, on_device=on_device, steps=8000))
    assert score < 0.7 if recurrent == "none" else score == 1


@pytest.mark.device
def test_acktr_learns_on_the_device():
    driver = make("Aim", {"name": "acktr", "entropy_coef": 0}, {"hidden": []}, on_device=True, steps=16_000, rate=0.25)
    assert train(driver) > 0.85


def test_a_replay_beyond_memory_is_refused_with_the_estimate():
    with pytest.raises(MemoryError, match=r"needs 83000\.0 GB.*agent.replay_size"):  # 72 + 11 bytes a step.
        make("Lamps", {"name": "dqn", "replay_size": 10**12}, steps=10**12)


def test_dqn_refuses_continuous_actions():
    with pytest.raises(ValueError, match="dqn needs discrete actions"):
        make("Aim", {"name": "dqn"})


def test_grad_drop_changes_the_trunks_gradient_alone():
    plain, dropping, driver = (
        make("Recall", {"name": "a2c", "grad_drop": on}, {"shared": True}) for on in (False, True, False)
    )
    batches = watch_batches(driver.agent)
    run(driver, 1)
    arrays = [*jax.tree.leaves(batches), np.float32(0), np.float32(0.5)]  # With the weights of entropy and value.
    gradients = (each.agent.optimizer.gradients(arrays) for each in (dropping, plain))
    pairs = zip(*gradients, strict=True)
    assert [np.allclose(ours, theirs, 1e-5, 1e-7) for ours, theirs in pairs] == [False] * 2 + [True] * 4


@pytest.mark.graphless
def test_ppo_logs_the_mean_mask():
    driver = make("Recall", {"name": "ppo", "rollout_steps": 8, "grad_drop": True}, {"shared": True})
    total, count = figures(run(driver, 1))["grad_drop_mask"]
    assert 0.5 <= total < count == 1


@pytest.mark.graphless
def test_a_reversible_trunk_from_a_config_takes_the_plain_steps():
    def losses(backprop):
        network = {"residual_blocks": 2, "residual_width": 6, "backprop": backprop, "hidden": []}
        driver = make("Recall", {"name": "dqn", "learning_starts": 0, "train_every": 8}, network)
        assert len(driver.agent.network.get_params()) == 12
        totals, counts = figures(run(driver, 6))["loss"]
        assert (counts == 1).all()
        return totals

    assert losses("reversible") == pytest.approx(losses("plain"), rel=1e-3)
