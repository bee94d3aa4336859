"""The figures that agents log, against numpy; and those settings of PPO that act on them."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from tests.rl.driving import figures, make, run, watch_batches

pytestmark = pytest.mark.graphless
RATE = 3.0
SGD = {"optimizer": {"learning_rate": RATE, "update_method": "sgd"}}


def means(chunks):
    return {name: totals[-1] / counts[-1] for name, (totals, counts) in figures(chunks).items() if counts[-1]}


@pytest.mark.parametrize("on_device", [False, True])
def test_ppo_stops_after_the_epoch_that_passes_target_kl_and_logs_its_steps(on_device):
    options = {"name": "ppo", "rollout_steps": 7, "minibatch_size": 56, "epochs": 5, "target_kl": 1e-4, "clip": 0.1}
    driver = make("tests.device_envs:Ledge", options, {"hidden": []}, on_device=on_device, sections=SGD)
    start = {param.name: param.get_value().astype(float) for param in driver.agent.network.get_params()}
    batches = watch_batches(driver.agent)
    chunks = run(driver, 1)
    [batch], logged = batches, means(chunks)
    rows, taken = np.column_stack([batch.observations, np.ones(56)]), np.eye(2)[batch.actions]
    actor, critic = (np.vstack([start[f"{head}.W"], start[f"{head}.b"]]) for head in ("policy", "value"))
    advantages = (batch.advantages - batch.advantages.mean()) / batch.advantages.std()

    # The first epoch is at the policy that acted. The second is after one step, too far away for a third to follow.
    policies, errors = [softmax(rows @ actor, axis=1)], [(rows @ critic)[:, 0] - batch.returns]
    policies.append(
        softmax(rows @ (actor + RATE / 56 * rows.T @ (advantages[:, None] * (taken - policies[0]))), axis=1)
    )
    errors.append(errors[0] - RATE / 56 * rows @ rows.T @ errors[0])
    ratios = (policies[1] / policies[0] * taken).sum(axis=1)
    expected = {
        "epochs": 2,
        "entropy": entropy(policies, axis=2).mean(),
        "value_loss": np.mean(np.square(errors)),
        "approx_kl": np.mean(ratios - 1 - np.log(ratios)) / 2,
        "clip_fraction": np.mean(abs(ratios - 1) > 0.1) / 2,
        "explained_variance": 1 - errors[0].var() / batch.returns.var(),
    }
    assert expected["clip_fraction"] > 0 and expected["explained_variance"] > -1 and chunks[0].updates[-1] == 2
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_a_target_kl_that_is_never_passed_changes_no_step():
    def trained(**target):
        driver = make("Ledge", {"name": "ppo", "rollout_steps": 7, "minibatch_size": 20} | target, on_device=True)
        return means(run(driver, 2)), np.array(driver.state.learner.params)

    (plain, params), (watched, watched_params) = trained(), trained(target_kl=100)
    assert watched == pytest.approx(plain | {"epochs": 4}, rel=1e-3)
    np.testing.assert_allclose(watched_params, params, atol=1e-5)


def test_dqn_logs_its_values_and_their_errors():
    options = {"name": "dqn", "gamma": 0.5, "learning_starts": 0, "train_every": 8}
    driver = make("Counter", options, {"hidden": []}, on_device=True)
    weights, bias = driver.agent.network.get_params()
    weights.set_value(np.zeros((1, 2), np.float32))
    bias.set_value(np.float32([6, 6]))
    driver.begin()
    logged = means(run(driver, 1))
    assert (logged["q_mean"], logged["td_error"]) == (6, abs(1 + 0.5 * 6 - 6))


@pytest.mark.parametrize(
    ("desired_kl", "first", "rates"),
    [(100, 3e-3, [3, 4.5, 6.75, 10, 10, 10]), (1e-30, 3e-3, [3, 2, 4 / 3, 8 / 9, 16 / 27, 32 / 81])],
    ids=["rising", "falling"],
)
def test_the_rate_follows_the_kl_from_epoch_to_epoch(desired_kl, first, rates):
    options = {"name": "ppo", "rollout_steps": 7, "minibatch_size": 28, "epochs": 3, "desired_kl": desired_kl}
    sections = {"optimizer": {"learning_rate": first, "update_method": "adam"}}
    driver = make("Ledge", options, {"hidden": []}, on_device=True, sections=sections)
    logged = [means(run(driver, 1))["learning_rate"] for _ in range(2)]
    assert logged == pytest.approx(np.reshape(rates, (2, 3)).mean(axis=1) / 1000, rel=1e-5)


def test_values_are_learned_in_the_units_of_all_returns_so_far():
    options = {"name": "ppo", "rollout_steps": 7, "minibatch_size": 56, "epochs": 2, "gae_lambda": 0.5}
    options |= {"normalize_values": True, "desired_kl": 100}
    sections = {"optimizer": {"learning_rate": 5e-3, "update_method": "sgd"}}
    driver = make("tests.device_envs:Ledge", options, {"hidden": []}, on_device=True, sections=sections)
    start = {param.name: param.get_value().astype(float) for param in driver.agent.network.get_params()}
    critic, batches = np.append(start["value.W"], start["value.b"]), watch_batches(driver.agent)
    run(driver, 2)
    mean, deviation, rates = 0, 1, iter([5e-3, 7.5e-3, 1e-2, 1e-2])
    for number, batch in enumerate(batches):
        rows, seen = (
            np.column_stack([batch.observations, np.ones(56)]),
            [each.returns for each in batches[: number + 1]],
        )
        np.testing.assert_allclose(batch.returns - batch.advantages, mean + deviation * rows @ critic, atol=1e-5)
        mean, deviation = np.mean(seen), np.std(seen)
        for _ in range(2):
            critic -= next(rates) / 56 * rows.T @ (rows @ critic - np.clip((batch.returns - mean) / deviation, -5, 5))
    driver.agent.commit(driver.state)
    head = driver.agent.network.value_head
    assert len(batches) == 2 and abs(deviation - 1) > 0.01
    np.testing.assert_allclose(np.append(head.W.get_value(), head.b.get_value()), critic, atol=1e-5)
