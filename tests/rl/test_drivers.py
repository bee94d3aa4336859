"""The device driver against the host driver, against numpy, and against itself in other chunks."""

import copy
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from accel_opt.rl import repeating
from accel_opt.rl.drivers import device as device_driver
from accel_opt.rl.faults import UnfitError
from tests.rl.driving import everything, figures, make, run, watch_batches

pytestmark = [pytest.mark.device, pytest.mark.graphless]

PPO = {"name": "ppo", "rollout_steps": 7, "minibatch_size": 21, "epochs": 2, "clip_schedule": "linear"}
DQN = {"name": "dqn", "prioritized": True, "n_step": 3, "double": True, "replay_size": 160, "learning_starts": 40}
DQN |= {"train_every": 20, "updates": 2, "batch_size": 8, "target_period": 50, "epsilon_steps": 200}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
SGD = {"optimizer": {"learning_rate": 0.05, "schedule": "linear", "update_method": "sgd"}}


@pytest.mark.parametrize(
    ("agent", "network", "env", "rounds"),
    [
        ({"name": "a2c"}, {}, {}, 6),
        (PPO | {"desired_kl": 1e-5, "normalize_values": True}, {}, NORMALIZED, 4),
        (PPO, {"recurrent": "gru", "recurrent_size": 4, "shared": True}, {}, 4),
        (DQN, {}, {"normalize_observations": True}, 20),
    ],
    ids=["a2c", "ppo", "recurrent", "dqn"],
)
def test_on_the_same_transitions_both_drivers_make_the_same_updates(agent, network, env, rounds):
    """The environment draws nothing, and the actions' draws follow from the seed."""
    drivers = [
        make("tests.device_envs:Ledge", agent, network, on_device=on_device, sections=SGD, **env)
        for on_device in (False, True)
    ]
    start = np.array(drivers[0].state.learner.params)
    host, device = (figures(run(driver, rounds)) for driver in drivers)
    episodes = host["length_mean"].sum(axis=1)
    assert 2 < episodes[0] / episodes[1] < 5 and abs(drivers[0].state.learner.params - start).max() > 0.01
    for ours, theirs in [(device, host), (drivers[1].state, drivers[0].state)]:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("agent", "env", "chunks"),
    [
        (PPO, NORMALIZED, [1, 11]),
        (DQN, {"normalize_observations": True}, [3, 40]),
        (DQN | {"train_every": 3}, {}, [20]),
    ],
    ids=["ppo", "dqn", "several bursts"],
)
def test_rounds_of_fixed_length_do_what_the_cpus_loop_does(monkeypatch, agent, env, chunks):
    """The chunks are no multiples of a call's rounds, so some calls have rounds too many."""
    states, logs = [], []
    for on_cpu in (True, False):
        as_on_a_gpu(monkeypatch, on_cpu)
        driver = make("Ledge", agent, on_device=True, sections=SGD, kwargs={"wind": 0.3}, **env)
        logs.append(figures([chunk for rounds in chunks for chunk in run(driver, rounds)]))
        states.append(driver.state)
    assert driver.rounds_per_call > 1 and max(chunks) % driver.rounds_per_call and int(driver.state.learner.steps) > 20
    for found in (logs, states):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *found)


def test_among_rounds_of_fixed_length_nothing_is_kept_of_one_with_nan_or_of_those_after(monkeypatch):
    states = []
    for on_cpu in (True, False):
        as_on_a_gpu(monkeypatch, on_cpu)
        driver = make("Lottery", DQN, on_device=True, sections=SGD, kwargs={"loser": None, "when": 9})
        (chunk,) = run(driver, 100)
        assert len(chunk.updates) == 4 and chunk.updates[-1] > 0
        with pytest.raises(UnfitError, match="nan"):
            run(driver, 100)
        states.append((driver.state, driver.games))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *states)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_integer_that_its_space_cannot_hold_is_not_wrapped_around(on_device):
    """The first round's five steps end at 250."""
    driver = make(
        "tests.device_envs:Odometer", {"name": "a2c", "rollout_steps": 5}, {"hidden": []}, on_device=on_device
    )
    run(driver, 1)
    with pytest.raises(UnfitError, match="Environment 0 .* observation"):
        run(driver, 1)


def as_on_a_gpu(monkeypatch, on_cpu):
    for module in (device_driver, repeating):
        monkeypatch.setattr(module, "cpu", SimpleNamespace(in_use=lambda: on_cpu))


def test_a_round_of_a2c_is_the_step_worked_out_in_numpy():
    options = {"name": "a2c", "gamma": 0.9, "rollout_steps": 7}
    driver = make("Ledge", options, {"hidden": []}, on_device=True, sections=SGD)
    params, batches = driver.agent.network.get_params(), watch_batches(driver.agent)
    before = {param.name: param.get_value().astype(float) for param in params}
    run(driver, 1)
    driver.agent.commit(driver.state)

    def value(observations):
        return (observations @ before["value.W"] + before["value.b"])[..., 0]

    seen, actions = batches[0].observations.reshape(7, 8, 2), batches[0].actions.reshape(7, 8)
    reached = seen + np.stack([actions - 0.5, np.full((7, 8), 0.25)], axis=2)
    fell, late = abs(reached[..., 0]) > 1, reached[..., 1] == 1.25
    assert fell.any() and (late & ~fell).any()
    np.testing.assert_array_equal(seen[1:], np.where((fell | late)[..., None], [0.25, 0], reached)[:-1])
    returns = np.vstack([np.zeros((7, 8)), value(reached[-1])])
    for t in reversed(range(7)):
        returns[t] = reached[t, :, 0] + 0.9 * ~fell[t] * np.where(late[t], value(reached[t]), returns[t + 1])
    rows, advantages = seen.reshape(56, 2), (returns[:-1] - value(seen)).reshape(56, 1)
    odds = np.exp(rows @ before["policy.W"] + before["policy.b"])
    ascent = {"policy": advantages * (np.eye(2)[actions.ravel()] - odds / odds.sum(axis=1, keepdims=True))}
    ascent["value"] = advantages
    for param in params:
        head, kind = param.name.split(".")
        step = 0.05 / 56 * (rows.T @ ascent[head] if kind == "W" else ascent[head].sum(axis=0))
        np.testing.assert_allclose(param.get_value() - before[param.name], step, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("agent", "env"), [(PPO, NORMALIZED), (DQN | {"noisy": True}, {})], ids=["ppo", "dqn"])
def test_the_lengths_of_chunks_change_no_bit_and_compile_nothing(agent, env, caplog):
    driver = make("Ledge", agent, on_device=True, kwargs={"wind": 0.3}, **env)
    start, results = copy.deepcopy(everything(driver)), []
    with jax.log_compiles():
        results.append([figures(run(driver, 13)), everything(driver)])
    assert "Compiling" in caplog.text
    driver.restore(start[0], iter(start[1:]), 0)
    driver._counter = 0
    caplog.clear()
    with jax.log_compiles():
        chunks = [chunk for rounds in (1, 7, 3, 2) for chunk in run(driver, rounds)]
    assert "Compiling" not in caplog.text
    np.testing.assert_equal([figures(chunks), everything(driver)], results[0])


def test_every_episode_starts_differently_also_where_32_bits_of_steps_wrap():
    driver = make("Aim", {"name": "a2c"}, {"hidden": []}, on_device=True)
    batches = watch_batches(driver.agent)
    for start in (0, 2**24, 2**31, 2**32):
        driver._counter = max(start - 40, 0)
        run(driver, 3)
    goals = np.concatenate([batch.observations for batch in batches])
    assert len(np.unique(goals)) > len(goals) - 3 == 477  # float32 lets a few meet by chance.
    assert abs(goals.mean()) < 0.1 and goals.std() == pytest.approx(3**-0.5, abs=0.05)


def test_an_episode_that_outlasts_a_chunk_carries_its_sum_over():
    driver = make("Lottery", {"name": "a2c"}, {"hidden": []}, on_device=True, kwargs={"max_episode_steps": 12})
    chunks = run(driver, 2) + run(driver, 1)
    assert figures(chunks)["return_mean"].tolist() == [[0, 0, 8 * 12], [0, 0, 8]]
