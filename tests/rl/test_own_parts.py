"""A config's `network.builder` and `agent.name` as `module:name`."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.experiment.config import ConfigError
from tests import ranks
from tests.rl.driving import both_drivers, figures, make, run, train

SQUARES = {"builder": "tests.rl.own_parts:Squares", "kwargs": {"width": 3}, "hidden": []}
SARSA = {"name": "tests.rl.own_parts:Sarsa"}
REINFORCE = {"name": "tests.rl.own_parts:Reinforce"}
graphless = pytest.mark.graphless


def values(agent):
    return {param.name: param.get_value() for param in agent.network.get_params()}


@pytest.mark.parametrize(
    "options",
    [
        {"name": "dqn", "learning_starts": 0, "train_every": 8},
        pytest.param({"name": "acktr"}, marks=graphless),
    ],
    ids=["dqn", "acktr"],
)
def test_a_builders_layers_are_trained_and_played_by(options, rng):
    driver = make("Ledge", options, SQUARES, on_device=True)
    agent, before = driver.agent, values(driver.agent)
    run(driver, 2)
    agent.commit(driver.state)
    after, (tower, head) = values(agent), ("q", "q.action0") if options["name"] == "dqn" else ("actor", "policy")
    assert all((before[name] != after[name]).any() for name in before)
    seen = rng.normal(size=(50, 2)).astype(np.float32)
    features = (seen @ after[f"{tower}.dense.W"] + after[f"{tower}.dense.b"]) ** 2
    inputs = agent.policy_inputs()
    act = ao.compile_function(inputs, agent.policy(*inputs).actions)
    actions = act(seen, np.zeros((50, 2), np.float32), np.zeros((50, 0), np.float32), np.zeros(50, bool))
    np.testing.assert_array_equal(actions, np.argmax(features @ after[f"{head}.W"] + after[f"{head}.b"], axis=1))


@both_drivers
def test_an_own_agents_rounds_are_the_steps_worked_out_in_numpy(on_device):
    sections = {"optimizer": {"learning_rate": 0.1, "update_method": "sgd"}}
    driver = make("tests.device_envs:Ledge", SARSA, on_device=on_device, sections=sections | {"network": {}})
    agent, rollouts, learn = driver.agent, [], driver.agent._own.learn

    def watched(state, rollout, *others):
        jax.debug.callback(lambda rollout: rollouts.append(jax.tree.map(np.array, rollout)), rollout)
        return learn(state, rollout, *others)

    agent._own.learn = watched
    q = np.vstack(list(values(agent).values()))
    target = np.vstack(sorted((variable.get_value() for variable in agent._others), key=np.ndim, reverse=True))
    logged, rewards, errors = figures(run(driver, 3))["error"], 0, []
    for rollout in rollouts:
        before, after = (np.insert(x.reshape(32, 2), 2, 1, axis=1) for x in (rollout.observations, rollout.reached))
        rewards, taken = rollout.rewards.ravel() + rewards / 8, np.eye(2)[rollout.actions.ravel()]
        wanted = rewards + 0.5 * ~rollout.terminated.ravel() * (after @ target).mean(axis=1)
        errors.append((before @ q * taken).sum(axis=1) - wanted)
        q = q - 0.1 / 32 * before.T @ (errors[-1][:, None] * taken)
        target = (target + q) / 2
    agent.commit(driver.state)
    np.testing.assert_allclose(np.vstack(list(values(agent).values())), q, atol=1e-5)
    np.testing.assert_allclose(logged, [np.mean(errors, axis=1), np.ones(3)], atol=1e-5)


@graphless
def test_an_own_agent_keeps_to_masked_factors():
    """The environment fails on a forbidden action. Chance scores 1."""
    assert train(make("Doors", REINFORCE, steps=3200, rate=0.05, kwargs={"factors": [3, 4]})) > 1.9


@graphless
def test_an_own_recurrent_agent_is_evaluated_handed_on_and_loaded(tmp_path):
    """Recall pays at its fourth step for the cue of its first."""
    config = {
        "total_steps": 1600,
        "env": {"id": "tests.device_envs:Recall", "count": 8, "normalize_observations": True},
        "network": {"hidden": []},
        "agent": REINFORCE,
        "optimizer": {"learning_rate": 0.05},
        "eval": {"every_steps": 800},
    }
    assert ao.train(config, out=tmp_path / "first")["best_eval_return_mean"] == 1
    rows, idle = [], {"init_from": tmp_path / "first/best", "optimizer.learning_rate": 1e-9, "total_steps": 800}
    ao.train(config, idle, out=tmp_path / "second", callback=rows.append)
    assert rows[0]["return_mean"] == 4 * rows[0]["paid"] > 0.8
    policy = ao.load_policy(tmp_path / "second")
    _, state = policy.step([[-1, 0], [1, 0]], policy.initial_state(2), True)
    assert policy.step([[0, 1], [0, 1]], state, False)[0].tolist() == [0, 1]


@graphless
@pytest.mark.parametrize(("name", "steps"), [("own_network", 10_000), ("own_agent", 40_000)])
def test_the_examples_learn(name, steps, tmp_path, monkeypatch):
    """Each makes its own call, which is cut short. A random policy scores 22."""
    train, summaries = ao.train, []

    def shorter(config, overrides=None):
        changes = {"total_steps": steps, "eval.episodes": 4}
        summaries.append(train(config, (overrides or {}) | changes, out=tmp_path))

    monkeypatch.chdir(ranks.ROOT / "examples")
    monkeypatch.setattr(ao, "train", shorter)
    runpy.run_path(f"{name}.py", run_name="__main__")
    assert summaries[0]["eval_return_mean"] > 100 and len(Path(f"{name}.py").read_text().splitlines()) < 100


@graphless
def test_an_own_agent_gets_ranks_resumption_async_and_a_policy(tmp_path):
    results = ranks.results(2, "tests.rl.own_agent_cases", OUT=tmp_path)
    whole, half, resumed = results["resumed"][0]
    assert half != resumed == whole and results["asynchronous"] == ["done"] * 2
    assert all("shared variables of tests.rl.own_parts:Sarsa differ" in text for text in results["local_variables"])
    logs = [(tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("whole", "parts")]
    assert len({tuple(json.loads(row)["error"] for row in rows) for rows in logs}) == 1
    assert ao.load_policy(tmp_path / "whole")(np.zeros((5, 2))).shape == (5,)


@graphless
@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"builder": "Squares"}, "builder must look like module:name"),
        ({"builder": None}, "kwargs are for a builder"),
        ({"conv": "small"}, "builder takes the place of the convolutions"),
        ({"builder": "tests.rl.own_parts:Square"}, "network.builder.*Did you mean 'Squares'"),
        ({"builder": "tests.rl.own_parts:not_a_layer", "kwargs": {}}, "must give an nn.Layer"),
        ({"kwargs": {}}, "network.kwargs.width is missing"),
        ({"kwargs": {"widht": 3}}, "Unknown key 'network.kwargs.widht'. Did you mean 'network.kwargs.width'"),
        ({"kwargs": {"width": 0}}, "network.kwargs.width is 0: Input should be greater"),
        ({"kwargs": {"width": "wide"}}, "network.kwargs.width is 'wide'"),
        ({"kwargs": {"width": 3, "fault": "vector"}}, "must return a float32 matrix.*not 1 axes"),
        ({"kwargs": {"width": 3, "fault": "pooled"}}, "a row for each observation, not \\(1, 3\\)"),
        ({"kwargs": {"width": 3, "fault": "hidden"}}, "shared variable gain, which would be neither trained"),
        ({"kwargs": {"width": 3, "fault": "dropout"}}, "Random streams"),
        ({"kwargs": {"width": 3, "fault": "drawn"}}, "keeps random numbers that are not parameters"),
        ({"kwargs": {"width": 3, "fault": "global"}}, "two of its layers share the parameter dense.W"),
        ({"kwargs": {"width": 3, "fault": "late"}}, "makes parameters when it is called"),
        ({"kwargs": {"width": 3, "fault": "centred"}}, "depends on the others in the batch"),
        ({"kwargs": {"width": 3, "fault": "idle"}}, "does not depend on the parameter spare.W"),
    ],
)
def test_a_wrong_network_is_refused_before_the_run_has_a_folder(network, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        ao.train("ppo_cartpole", {"network": SQUARES | network}, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@graphless
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.gama": 1}, "Unknown key 'agent.gama'. Did you mean 'agent.gamma'"),
        ({"agent.gamma": 2}, "agent.gamma is 2: Input should be less than or equal to 1"),
        ({"agent.name": "tests.rl.own_parts:Squares"}, "must be a subclass of ao.Agent"),
        ({"agent.name": "own_parts.py:Sarsa"}, "agent.name is .*a module goes before the colon"),
        ({"agent.fault": "no loss"}, "must call task.minimize once"),
        ({"agent.fault": "name"}, "a figure named 'loss' already"),
        ({"agent.fault": "scores"}, "must give int32 actions with 1 axes"),
        ({"agent.fault": "stream"}, "draws from a RandomStream"),
        ({"agent": REINFORCE | {"fault": "endless"}}, "must read `first`"),
        ({"agent": REINFORCE | {"fault": "narrow"}}, r"shapes \(\(8,\), \(8, 1\)\).* must be \(\(8,\), \(8, 4\)\)"),
        ({"agent": REINFORCE | {"fault": "keys"}}, "rows of plain numbers, and one is key"),
        (
            {"agent": REINFORCE | {"fault": "unmasked"}, "env.id": "tests.envs:Doors-v0"},
            "action mask, which it ignores",
        ),
        ({"env.normalize_observations": True}, "acts in task.trunk, which it does not use"),
        ({"network.hidden": [8]}, "network.hidden acts in task.trunk, which it does not use"),
        ({"env.normalize_rewards": True}, "left to an agent of your own"),
    ],
)
def test_a_wrong_agent_is_refused_before_the_run_has_a_folder(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        ao.train("ppo_cartpole", {"agent": SARSA} | overrides, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@graphless
@pytest.mark.parametrize(
    ("agent", "fault", "error", "message"),
    [
        (SARSA, "forgets", TypeError, "Sarsa.learn must return its state"),
        (REINFORCE, "drops", TypeError, "Reinforce.learn never learns"),
        (REINFORCE, "column", ValueError, r"input 3 \('r'\) must have shape \(any\), but .* \(32, 1\)"),
        (REINFORCE, "short", ValueError, r"the same number of rows, not \[32, 32, 32, 31\]"),
        (REINFORCE, "flat", ValueError, "picks must be a matrix of integers"),
        (REINFORCE, "beyond", IndexError, "picks must lie between 0 and 31"),
    ],
)
def test_a_mistake_in_learn_stops_the_first_round(agent, fault, error, message):
    with pytest.raises(error, match=message):
        run(make("Recall", agent | {"fault": fault}, sections={"network": {}}), 1)
