"""Scores a greedy policy on fresh environments."""

import contextlib
import functools
from collections.abc import Callable

from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.making import is_self_contained
from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.faults import DataError, raise_together
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Policy, Sampler
from accel_opt.rl.seeds import Stream, derive_seed
from accel_opt.rl.settings import EnvSettings

_SIDE_BY_SIDE = 32
#: An episode without a time limit that lasts so many steps is taken to be endless.
ENDLESS = 50_000


def evaluate(
    make_policy: Callable[[int], Policy],
    env: EnvSettings,
    seed: int,
    episodes: int,
    max_steps: int | None,
    group: Group,
    stopped: Callable[[], bool] = bool,
) -> list[float]:
    """The group's scores. Each environment plays one game, so short games count no more than long ones.

    A simulator may allow only so many copies, so no more of a user's are open at once than in training.
    """
    mine, failure = group.share(episodes), None
    most = _SIDE_BY_SIDE if is_self_contained(env) else max(1, min(len(group.share(env.count)), _SIDE_BY_SIDE))
    scores: list[float] = []
    make_policy = functools.cache(make_policy)
    try:
        for start in range(0, len(mine), most):
            numbers = mine[start : start + most]
            seeds = [derive_seed(seed, Stream.EVALUATION_ENV, number) for number in numbers]
            with contextlib.closing(Sampler(make_envs(env, seeds, training=False))) as sampler:
                scores += play(sampler, make_policy(len(seeds)), max_steps, env.id, numbers, stopped)
            if stopped():
                break
    except DataError as error:
        failure = error
    raise_together(group, failure, "the evaluation")
    return [score for part in group.gather(scores, "the evaluation") for score in part]


def play(
    sampler: Sampler, policy: Policy, max_steps: int | None, env_id: str, numbers: range, between: Callable[[], object]
) -> list[float]:
    """The scores of the games with these ``numbers``. ``between`` comes after a step, and ends them if it is true."""
    scores: dict[int, float] = {}
    steps = 0
    while steps != max_steps:
        if steps == ENDLESS and max_steps is None and not sampler.time_limited:
            raise DataError(
                f"A greedy episode of {env_id} has no time limit and has not ended in {ENDLESS:,} steps, so it has no "
                "score. Set eval.max_steps, or `eval --max-steps`, to the number of steps that count."
            )
        try:
            sampler.collect(policy, 1)
        except UnfitValueError as found:
            who = f"Evaluation environment {numbers[found.env]} of {env_id}"
            raise found.named(who, steps + found.time) from None
        steps += 1
        for episode in sampler.take_episodes():
            scores.setdefault(episode.env, episode.score)
        if len(scores) == sampler.count or between():
            break
    return [float(scores.get(env, sampler.scores[env])) for env in range(sampler.count)]
