"""A batch of device environments: it counts time and scores, resets, and keeps the observation from before a reset."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.rl.agents.agent import Acted, Rollout
from accel_opt.rl.envs.device import CheckedEnv, PyTree
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.keys import several


class Games(NamedTuple):
    """Where the environments stand. Every array has a row for each."""

    states: PyTree
    observations: jax.Array
    #: The steps and the score of the episode so far.
    lengths: jax.Array
    scores: jax.Array
    memory: jax.Array


def begin(env: CheckedEnv, keys: jax.Array, memory_size: int) -> Games:
    count = len(keys)
    zeros = jnp.zeros(count, np.int32), jnp.zeros(count, np.float32), jnp.zeros((count, memory_size), np.float32)
    return Games(*jax.vmap(env.reset)(keys), *zeros)


def play(
    env: CheckedEnv,
    act: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Acted],
    games: Games,
    keys: jax.Array,
    noise: jax.Array,
) -> tuple[Games, Rollout, jax.Array]:
    """A step for each row of the noise. Also returns the totals of the episodes that ended, as ``Driver._chunk`` takes.

    Every step has its next episode's start drawn beforehand, as one large draw is far cheaper than many small ones.
    """
    for_steps, for_starts = jax.vmap(lambda key: several(key, (2, len(noise))), out_axes=2)(keys)
    starts = jax.vmap(jax.vmap(env.reset))(for_starts)

    def out_of_time(lengths: jax.Array, terminated: jax.Array) -> jax.Array:
        return lengths >= env.max_episode_steps if env.max_episode_steps else jnp.zeros_like(terminated)

    def step(games: Games, given: tuple[jax.Array, jax.Array, PyTree]) -> tuple[Games, PyTree]:
        (noise, keys, start), first = given, games.lengths == 0
        actions, memory, notes = act(games.observations, first, games.memory, noise)
        states, reached, rewards, terminated = jax.vmap(env.step)(keys, games.states, actions)
        lengths, scores = jnp.minimum(games.lengths, 2**31 - 2) + 1, games.scores + rewards
        ended = terminated | out_of_time(lengths, terminated)
        following = jax.tree.map(
            lambda new, old: _where(ended, new, old), (*start, 0, 0.0), (states, reached, lengths, scores)
        )
        reports = jax.vmap(env.report)(states) if env.reported else None
        seen = games.observations, actions, notes, rewards, terminated, reached, memory, lengths, scores, reports
        return Games(*following, memory), seen  # type: ignore[call-arg]

    after, seen = jax.lax.scan(step, games, (noise, for_steps, starts), unroll=cpu.unrolled())
    observations, actions, notes, rewards, terminated, reached, memory, lengths, scores, reports = seen
    truncated = out_of_time(lengths, terminated)
    memory = jnp.concatenate([games.memory[None], memory])
    rollout = Rollout(observations, lengths == 1, actions, notes, rewards, terminated, truncated, reached, memory)
    columns = [jnp.ones_like(scores), scores, lengths]
    for n in range(len(env.reported)):
        is_finite = jnp.isfinite(reports[..., n])
        columns += [jnp.where(is_finite, reports[..., n], 0), is_finite]
    episodes = jnp.stack(columns, dtype=np.float32)
    return after, rollout, jnp.where(terminated | truncated, episodes, 0).sum(axis=(1, 2))


class Unfit(NamedTuple):
    """Where a number is not finite, after so many steps of a rollout."""

    time: jax.Array
    env: jax.Array
    is_observation: jax.Array
    value: jax.Array


def is_fit(spaces: Spaces, rollout: Rollout, after: Games) -> jax.Array:
    arrays = [rollout.rewards, rollout.observations, rollout.reached, after.observations]
    finite = jnp.isfinite(jnp.concatenate([x.ravel() for x in arrays if x.dtype.kind == "f"])).all()
    return finite & allowing(spaces, rollout, after).all() if spaces.mask else finite


def allowing(spaces: Spaces, rollout: Rollout, after: Games) -> jax.Array:
    """By time, environment and factor: whether the mask allows an action."""
    mask = jnp.concatenate([rollout.observations[..., spaces.mask], after.observations[None, :, spaces.mask]])
    return jnp.stack([each.any(axis=2) for each in jnp.split(mask != 0, spaces.factor_starts[1:], axis=2)], axis=2)


def first_unfit(rollout: Rollout, after: Games) -> Unfit:
    """Its value is finite if there is none."""
    steps, count = rollout.rewards.shape
    numbers = jnp.concatenate([rollout.rewards[..., None], rollout.reached.reshape(steps, count, -1)], axis=2)
    seen = jnp.concatenate([rollout.observations, after.observations[None]]).reshape(steps + 1, count, -1)
    numbers = jnp.concatenate([jnp.pad(numbers, [(1, 0), (0, 0), (0, 0)]), seen], axis=2)
    time, env, column = jnp.unravel_index(jnp.argmin(jnp.isfinite(numbers)), numbers.shape)
    return Unfit(time, env, column > 0, numbers[time, env, column])


def _where(rows: jax.Array, chosen: jax.Array, otherwise: jax.Array) -> jax.Array:
    return jnp.where(rows.reshape(-1, *[1] * (otherwise.ndim - 1)), chosen, otherwise)
