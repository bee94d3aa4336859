"""Environments and agents brought back from their state, against the same ones going on."""

import contextlib
import dataclasses
import time

import numpy as np
import pytest

from accel_opt.rl.drivers.host import HostDriver
from accel_opt.rl.envs import atari, make_envs
from accel_opt.rl.journal import Journal
from accel_opt.rl.replay import PrioritizedReplay
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import EnvSettings
from tests.rl.driving import everything, figures, make, run


def play(sampler, seed, rounds, steps):
    rng, spaces = np.random.default_rng(seed), sampler.spaces

    def policy(t, observations, first):
        size = len(first)
        return rng.integers(spaces.action_size, size=size) if spaces.discrete else rng.normal(size=(size, 1))

    sampler.take_episodes()
    return [dataclasses.asdict(sampler.collect(policy, steps)) for _ in range(rounds)], sampler.take_episodes()


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("settings", "rounds", "steps"),
    [
        ({"id": "cartpole-v1"}, 300, 1),
        ({"id": "Pendulum-v1", "workers": 2}, 3, 90),
        ({"id": "ALE/Breakout-v5"}, 3, 170),
    ],
)
def test_environments_come_back_mid_episode(settings, rounds, steps, monkeypatch):
    monkeypatch.setattr(atari, "_STEPS_PER_SEED", 300)
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(contextlib.closing(Sampler(make_envs(EnvSettings(**settings), [1, 2, 3]))))
            for _ in range(2)
        )
        play(first, 0, rounds, steps)
        states = [first.env_state(env) for env in range(3)]
        assert any(state["journal/seeding"] and len(state["journal/actions"]) for state in states)
        assert second.restore(states) == []
        np.testing.assert_equal(play(second, 1, rounds, steps), play(first, 1, rounds, steps))
        np.testing.assert_equal(second.env_state(2), first.env_state(2))


@pytest.mark.graphless
def test_an_environment_that_ignores_its_seed_begins_anew():
    first, second = (Sampler(make_envs(EnvSettings(id="tests.envs:Wild-v0"), [1, 2])) for _ in range(2))
    play(first, 0, 1, 6)
    assert second.restore([first.env_state(env) for env in range(2)]) == [0, 1]
    [rollout], episodes = play(second, 0, 1, 4)
    assert rollout["first"][0].all() and [episode.length for episode in episodes] == [4, 4]


def plodded(steps):
    game = {"score": 0.0, "length": steps, "first": False, "observation": np.float32([steps])}
    return game | {"journal/seeding": 0, "journal/actions": np.zeros(steps, np.int32), "journal/score": 0.0}


@pytest.mark.graphless
def test_a_workers_episode_may_take_longer_than_the_timeout_and_one_of_hours_begins_anew(monkeypatch):
    monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "1")
    settings = EnvSettings(id="tests.envs:Plodding", workers=1, resume_seconds=15)
    with contextlib.closing(Sampler(make_envs(settings, [1, 2]))) as sampler:
        began = time.monotonic()
        assert sampler.restore([plodded(1_000_000), plodded(150)]) == [0]
        assert time.monotonic() - began < 10
        assert sampler.collect(lambda *_: 0, 1).observations[1, :, 0].tolist() == [1, 151]


@pytest.mark.graphless
def test_a_journal_keeps_every_action_since_the_seed_as_it_grows(rng):
    journal, actions = Journal(2), rng.normal(size=(7000, 2, 3)).astype(np.float32)
    for start in range(0, 7000, 7):
        journal.add(actions[start : start + 7], np.zeros(2))
        if start in (1400, 4900):
            journal.reseeded(int(start > 1400), 2, 0.0)
    np.testing.assert_equal([journal.entry(env)["actions"] for env in range(2)], [actions[1405:, 0], actions[4905:, 1]])


@pytest.mark.graphless
@pytest.mark.parametrize("age", [1, 2, 5])
def test_a_lost_episode_is_in_the_replay_as_if_its_time_had_run_out(age):
    cut, truncated = (PrioritizedReplay(40, (1,), n_step=3, seed=0) for _ in range(2))
    for t in range(9):
        start = t + 100 * (t >= age)
        for replay, limit in [(cut, False), (truncated, t == age - 1)]:
            replay.add([[start]], [0], [t], [False], [limit], [[start + 1]])
        if t == age - 1:
            cut._cut_short(0)
    assert len(cut) == len(truncated) == 7
    np.testing.assert_equal(cut.sample(99), truncated.sample(99))


@pytest.mark.parametrize(
    ("options", "network"),
    [
        ({"name": "dqn", "noisy": True, "learning_starts": 16, "train_every": 8}, {}),
        pytest.param({"name": "a2c", "rollout_steps": 3}, {"recurrent": "gru"}, marks=pytest.mark.graphless),
    ],
)
def test_noise_and_memory_come_back(options, network):
    first, second = (make("Recall", options, network) for _ in range(2))
    run(first, 5)
    second = HostDriver(second.agent, first.own_steps, second.sampler)
    assert second.restore(first.agent.common_state(first.state), first.env_states(), first.own_steps) == []
    np.testing.assert_equal(figures(run(second, 3)), figures(run(first, 3)))
    np.testing.assert_equal(everything(second), everything(first))
