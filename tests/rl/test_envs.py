import contextlib
import dataclasses
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

from accel_opt.rl.envs import atari, make_envs
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.seeds import Stream, derive_seed
from accel_opt.rl.settings import EnvSettings

pytestmark = pytest.mark.graphless


def collect(steps, policy=lambda t, observations, first: 0, seeds=(1, 2, 3), training=True, **settings):
    with contextlib.closing(Sampler(make_envs(EnvSettings(**settings), seeds, training=training))) as sampler:
        return sampler.collect(policy, steps), sampler.take_episodes()


@pytest.mark.parametrize("truncate", [False, True])
def test_resets_take_no_step_and_keep_the_final_observation(truncate):
    rollout, episodes = collect(7, id="tests.envs:Counter-v0", kwargs={"truncate": truncate})
    pairs = [(rollout.observations[t, 0, 0], rollout.reached()[t, 0, 0]) for t in range(7)]
    assert pairs == [(0, 1), (1, 2), (2, 3)] * 2 + [(0, 1)]
    assert (rollout.truncated.sum(), rollout.terminated.sum()) == ((6, 0) if truncate else (0, 6))
    assert [(episode.score, episode.length) for episode in episodes] == [(3, 3)] * 6


def test_workers_give_what_one_process_does():
    def policy(t, observations, first):
        return observations[:, 0] > 0

    here, _ = collect(40, policy, id="CartPole-v1")
    there, _ = collect(40, policy, id="CartPole-v1", workers=2)
    assert here.finals
    np.testing.assert_equal(dataclasses.asdict(there), dataclasses.asdict(here))


def test_workers_have_neither_mpi_nor_a_gpu_and_spaces_are_adapted(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    rollout, _ = collect(1, lambda *_: [[0, 0], [0, 2], [1, 2]], id="tests.envs:Echo-v0", workers=1)
    assert rollout.observations[1].tolist() == [[0, 1, 0, 0, 0], [0, 3, 0, 0, 0], [1, 3, 0, 0, 0]]


def test_a_worker_that_dies_is_reported():
    with pytest.raises(RuntimeError, match="worker for .*Counter-v0 raised OSError: the simulator broke"):
        collect(5, id="tests.envs:Counter-v0", kwargs={"fail_at": 3}, workers=1)


def test_wrappers_apply_in_order():
    wrappers = [
        {"name": "TimeLimit", "kwargs": {"max_episode_steps": 2}},
        {"name": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 3}},
    ]
    rollout, _ = collect(2, id="tests.envs:Recall-v0", wrappers=wrappers)
    assert rollout.observations.shape == (3, 3, 3, 2) and rollout.truncated[1].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "CartPoll-v1"}, "'CartPoll-v1'.*CartPole"),
        ({"id": "CartPoll-v1", "workers": 1}, "'CartPoll-v1'"),
        ({"id": "nowhere:Thing-v0"}, "nowhere"),
        ({"id": "CartPole-v1", "kwargs": {"gravity": 1}}, "gravity"),
        ({"id": "CartPole-v1", "wrappers": [{"name": "Nothing"}]}, "wrapper 'Nothing'"),
        ({"id": "ALE/Pang-v5"}, "'ALE/Pang-v5'"),
        *(({"id": f"ALE/{game}-v5"}, "no one-player version") for game in ("Combat", "Joust", "MazeCraze", "Warlords")),
        ({"id": "ALE/Pong-v5", "kwargs": {"frameskip": 0}}, "env.kwargs.frameskip must be"),
        ({"id": "ALE/Pong-v5", "kwargs": {"stack_num": 0}}, "env.kwargs.stack_num must be"),
        ({"id": "ALE/Pong-v5", "kwargs": {"sticky": 1}}, "Cannot make.*sticky"),
    ],
)
def test_an_environment_that_cannot_be_made_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        collect(1, **settings)


def test_atari_clips_rewards_and_ends_episodes_with_lives_but_scores_whole_games(rng):
    def policy(t, observations, first):
        return rng.integers(6, size=len(first))

    rollout, games = collect(1000, policy, seeds=(1, 2), id="ALE/SpaceInvaders-v5")
    game = next(game for game in games if game.env == 1)
    rewards = rollout.rewards[: game.length, 1]
    assert rewards.max() == 1 and game.score >= 5 * rewards.sum() > 0
    assert rollout.terminated[: game.length, 1].sum() == 3
    assert (rollout.observations.dtype, rollout.observations.shape[2:]) == (np.uint8, (4, 84, 84))
    # What compact replay relies on, also at the end of a life or a game.
    assert np.array_equal(rollout.reached()[:, :, :-1], rollout.observations[:-1, :, 1:])


def test_ataris_time_limit_counts_frames_and_truncates_with_the_final_observation():
    limit = {"max_num_frames_per_episode": 200, "noop_max": 0, "use_fire_reset": False}
    rollout, games = collect(101, seeds=(1,), id="ALE/Pong-v5", kwargs=limit)
    assert np.flatnonzero(rollout.truncated).tolist() == [49, 99] and not rollout.terminated.any()
    assert [game.length for game in games] == [50, 50]
    assert np.array_equal(rollout.reached()[49, :, :-1], rollout.observations[49, :, 1:])
    assert not np.array_equal(rollout.reached()[49], rollout.observations[50])


def test_ataris_actions_are_sticky_as_in_gymnasium():
    def seeds_matter(**kwargs):
        rollout, _ = collect(
            40, lambda t, *_: 2 + t % 2, seeds=(1, 2), id="ALE/Pong-v5", kwargs={"noop_max": 0} | kwargs
        )
        return not np.array_equal(rollout.observations[:, 0], rollout.observations[:, 1])

    assert seeds_matter() and not seeds_matter(repeat_action_probability=0)
    registered = gym.spec("ALE/Pong-v5").kwargs["repeat_action_probability"]
    assert EnvSettings(id="ale/pong-v5").kwargs == {"repeat_action_probability": registered}


@pytest.mark.parametrize(("cores", "threads"), [([5], 1), ([4, 5, 6], 2)])
def test_atari_takes_no_more_threads_than_it_has_cores_and_games(cores, threads, monkeypatch):
    monkeypatch.setattr(atari, "allowed_cores", lambda: cores)
    with mock.patch("ale_py.vector_env.AtariVectorEnv") as made:
        made().ale.get_action_set.return_value, made().single_observation_space.shape = [0, 1], (4, 84, 84)
        make_envs(EnvSettings(id="ALE/Pong-v5"), [1, 2])
    assert made.call_args.kwargs["num_threads"] == threads


def test_evaluation_plays_each_episode_once_and_cuts_off_endless_ones():
    def scores(max_steps):
        return evaluate(lambda n: lambda *_: 0, EnvSettings(id="tests.envs:Counter-v0"), 0, 35, max_steps, Group(None))

    assert (scores(100), scores(2)) == ([3] * 35, [2] * 35)


@pytest.mark.parametrize("workers", [0, 1])
def test_evaluation_scores_whole_episodes_and_refuses_an_endless_one(workers, monkeypatch):
    def scores(**kwargs):
        env = EnvSettings(id="tests.envs:Spiky-v0", kwargs=kwargs, workers=workers)
        return evaluate(lambda n: lambda *_: 0, env, 0, 1, None, Group(None))

    monkeypatch.setattr("accel_opt.rl.evaluation.ENDLESS", 10)
    assert scores(max_episode_steps=25) == [25]
    with pytest.raises(RuntimeError, match="has not ended in 10 steps.*eval.max_steps"):
        scores()


def test_runs_and_environments_share_no_seeds():
    assert len(
        {derive_seed(run, stream, env) for run in range(10) for stream in Stream for env in range(10)}
    ) == 100 * len(Stream)
