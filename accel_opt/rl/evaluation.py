"""Scores a greedy policy on fresh environments."""

import contextlib
from collections.abc import Callable

from accel_opt.rl.envs import make_groups
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Policy, Sampler
from accel_opt.rl.seeds import Stream, derive_seed
from accel_opt.rl.settings import EnvSettings

_SIDE_BY_SIDE = 32


def evaluate(
    make_policy: Callable[[int], Policy],
    env: EnvSettings,
    seed: int,
    episodes: int,
    max_steps: int,
    group: Group,
    stopped: Callable[[], bool] = bool,
) -> list[float]:
    """The group's scores. Each environment plays one game, so short games count no more than long ones."""
    mine, scores = group.share(episodes), []
    for start in range(0, len(mine), _SIDE_BY_SIDE):
        seeds = [derive_seed(seed, Stream.EVALUATION_ENV, index) for index in mine[start : start + _SIDE_BY_SIDE]]
        with contextlib.closing(Sampler(make_groups(env, seeds, training=False))) as sampler:
            scores += _play(sampler, make_policy(len(seeds)), max_steps, stopped)
    return [score for part in group.gather(scores, "the evaluation") for score in part]


def _play(sampler: Sampler, policy: Policy, max_steps: int, stopped: Callable[[], bool]) -> list[float]:
    scores: dict[int, float] = {}
    for _ in range(max_steps):
        sampler.collect(policy, 1)
        for episode in sampler.take_episodes():
            scores.setdefault(episode.env, episode.score)
        if len(scores) == sampler.count or stopped():
            break
    return [float(scores.get(env, sampler.scores[env])) for env in range(sampler.count)]
