"""Agents under masks and with factors. The environments fail on a forbidden action, in training and in evaluation."""

import numpy as np
import pytest

from accel_opt.graph import compile_function
from accel_opt.rl.agents import idle_agent
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.faults import UnfitError
from accel_opt.rl.group import Group
from tests.rl.driving import configure, figures, make, run

pytestmark = pytest.mark.graphless

DQN = {"name": "dqn", "learning_starts": 64, "train_every": 16, "epsilon_steps": 1500, "target_period": 100}
AGENTS = {
    "ppo": ({"name": "ppo", "rollout_steps": 8, "minibatch_size": 64}, 0.1),
    "a2c": ({"name": "a2c", "rollout_steps": 4, "entropy_coef": 0.1}, 0.05),
    "acktr": ({"name": "acktr", "rollout_steps": 4}, 0.25),
    "dqn": (DQN | {"double": True}, 0.02),
}


@pytest.mark.parametrize(
    ("name", "on_device", "kwargs"),
    [
        ("ppo", False, {"via": "method"}),
        ("dqn", False, {"via": "info"}),
        ("a2c", False, {"via": "observation", "factors": [3, 4]}),
        ("acktr", False, {"via": "info", "factors": [3, 4]}),
        *(pytest.param(name, True, {}, marks=pytest.mark.device) for name in ("ppo", "dqn")),
    ],
)
def test_an_agent_keeps_to_the_mask_and_learns(name, on_device, kwargs):
    """Chance scores 1, and succeeds in a quarter or a sixteenth of the episodes."""
    (options, rate), network = AGENTS[name], {"hidden": [32] if name == "dqn" else []}
    driver = make("Doors", options | {"gamma": 0.5}, network, on_device=on_device, steps=4800, rate=rate, kwargs=kwargs)
    agent = driver.agent
    with agent.learners:
        log = figures(run(driver, 4800 // driver.steps_per_round))
        agent.commit(driver.state)
    assert np.mean(evaluate(agent.greedy_policy, agent.settings.env, 0, 32, None, Group(None))) > 1.9
    successes, episodes = log["episode/is_success"]
    np.testing.assert_array_equal(episodes, log["return_mean"][1])
    early, late = (ours.sum() / all_.sum() for ours, all_ in np.array_split(log["episode/is_success"], 10, axis=1)[::9])
    assert early + 0.2 < late and np.isfinite(log["loss"]).all()
    if on_device:  # The number that is NaN without success is left out just then.
        np.testing.assert_array_equal(log["episode/perfect"], [2 * successes, successes])
        assert {name for name in log if name.startswith("episode/")} == {"episode/is_success", "episode/perfect"}


@pytest.mark.parametrize("double", [False, True])
def test_dqns_target_is_over_the_actions_that_are_allowed_next(double, rng):
    agent = idle_agent(configure("Doors", {"name": "dqn", "double": double, "huber": None}, {"hidden": []}))
    before, after = np.float32(rng.random((2, 50, 6)) < 0.5)
    after[np.arange(50), rng.integers(2, 6, 50)] = 1
    online, target = ([p.get_value() for p in network.get_params()] for network in (agent.network, agent.target))
    values, next_values = before @ online[0] + online[1], after @ target[0] + target[1]
    scores = after @ online[0] + online[1] if double else next_values
    best, actions = np.where(after[:, 2:], scores, -np.inf).argmax(axis=1), rng.integers(4, size=50)
    errors = 1 + 0.5 * next_values[np.arange(50), best] - values[np.arange(50), actions]
    inputs, loss, _, _ = agent._loss_graph(None)
    found = compile_function(inputs, loss)(before, actions, np.ones(50), np.full(50, 0.5), after, np.ones(50))
    assert (best != scores.argmax(axis=1)).any() and found == pytest.approx(np.mean(errors**2) / 2, rel=1e-5)


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.device)])
def test_a_state_without_an_allowed_action_stops_the_run(on_device):
    driver = make("tests.device_envs:Doors", {"name": "a2c"}, {"hidden": []}, on_device=on_device, kwargs={"stuck": 1})
    with pytest.raises(UnfitError, match="Environment 0 .* action mask at step 8, which allows no action in factor 1"):
        run(driver, 1)
