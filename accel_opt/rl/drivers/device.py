"""The device driver: many whole rounds in one compiled call."""

import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.optim.state import Fault
from accel_opt.rl import keys
from accel_opt.rl.agents.agent import Agent, AgentState, Plan
from accel_opt.rl.drivers import games
from accel_opt.rl.drivers.driver import Chunk, Driver, record
from accel_opt.rl.envs.device import CheckedEnv
from accel_opt.rl.seeds import Stream
from accel_opt.rl.state import State
from accel_opt.sync import timing

# A call cannot be interrupted, and the log and the progress bar wait for it.
_SECONDS_PER_CALL = 0.25
_MOST_ROUNDS = 4096
_MOST_PARTS = 16
# A round's record ends with its episodes' three totals, and the two numbers of `first_unfit`.
_OWN_COLUMNS = 5


class _Carry(NamedTuple):
    rounds: jax.Array
    state: AgentState
    games: games.Games
    records: jax.Array


class DeviceDriver(Driver):
    """One program serves any number of rounds, so how a run is cut into calls changes no bit of its result."""

    def __init__(self, agent: Agent, start: int, env: CheckedEnv) -> None:
        super().__init__(agent, start)
        self._env, self._env_words = env, self._words(Stream.TRAINING_ENV)
        self.envs_per_part = math.ceil(len(self.envs) / _MOST_PARTS)
        begin = jax.jit(lambda *words: games.begin(env, keys.round_keys(*words), agent.memory_size))
        self.games = begin(self._words(Stream.FIRST_RESET), keys.counters(np.array(start)))
        self._rounds, self._pace = agent.learner.jit(self._trace_rounds, donate_argnums=(0, 1)), 1

    def _trace_round(
        self, state: AgentState, before: games.Games, plan: Plan, counter: jax.Array
    ) -> tuple[AgentState, games.Games, jax.Array]:
        agent, for_envs = self.agent, keys.round_keys(self._env_words, counter)
        act = functools.partial(agent.act, state.learner)
        after, rollout, episodes = games.play(self._env, act, before, for_envs, self._noise(plan, counter))
        unfit = games.first_unfit(rollout)
        fault = Fault.CALLER.where(unfit[1] >= 0, state.learner.fault)
        state = state._replace(learner=state.learner._replace(fault=fault))
        state, figures = agent.learn(state, rollout, plan, keys.round_keys(self._learning_words, counter))
        return state, after, jnp.concatenate([record(state, figures), episodes, unfit])

    def _trace_rounds(
        self, state: AgentState, start: games.Games, rounds: jax.Array, plans: Plan, counters: jax.Array
    ) -> _Carry:
        def advance(carry: _Carry) -> _Carry:
            plan, counter = jax.tree.map(lambda rows: rows[carry.rounds], (plans, counters))
            state, after, row = self._trace_round(carry.state, carry.games, plan, counter)
            records = jax.lax.dynamic_update_index_in_dim(carry.records, row, carry.rounds, 0)
            return _Carry(carry.rounds + 1, state, after, records)

        records = jnp.zeros((len(counters), self._record_length + _OWN_COLUMNS), np.float32)
        carry = _Carry(jnp.int32(0), state, start, records)
        return jax.lax.while_loop(
            lambda carry: (carry.rounds < rounds) & (carry.state.learner.fault == 0), advance, carry
        )

    def pace(self) -> int:
        # Rounds without updates say nothing of how long the others take.
        idle = (self.agent.warm_up - self.own_steps - 1) // self.steps_per_round
        return min(self._pace, idle) if idle > 0 else self._pace

    def run(self, steps: int, rounds: int) -> Chunk:
        began, warming = time.monotonic(), self.own_steps < self.agent.warm_up
        plans, counters = self._plans(steps, rounds)
        padded = jax.tree.map(lambda rows: np.resize(rows, (_MOST_ROUNDS, *rows.shape[1:])), (plans, counters))
        with timing.Activity("compiled"):
            done, self.state, self.games, written = self._rounds(self.state, self.games, np.int32(rounds), *padded)
            records = np.asarray(written)[: int(done)]
        if (place := int(records[-1, -1])) >= 0:
            raise self._unfit(steps + (len(records) - 1) * self.steps_per_round, place, records[-1, -2])
        affordable = int(rounds * _SECONDS_PER_CALL / (time.monotonic() - began))
        self._pace = max(1, min(affordable, 8 * self._pace, _MOST_ROUNDS))
        if warming and self.own_steps + self.steps_per_round >= self.agent.warm_up:
            self._pace = 1
        return self._chunk(records[:, :-_OWN_COLUMNS], plans, records[:, -_OWN_COLUMNS:-2].T)

    def _unfit(self, steps: int, place: int, value: float) -> FloatingPointError:
        row, is_observation = divmod(place, 2)
        t, env = divmod(row, len(self.envs))
        return FloatingPointError(
            f"Environment {self.envs[env]} of {self.agent.settings.env.id} gave "
            f"{'an observation with' if is_observation else 'the reward'} {value} at step "
            f"{steps + (t + 1) * self.agent.settings.env.count:,}. Nothing was learned from it. Fix the environment."
        )

    def _leaves(self) -> dict[str, jax.Array]:
        paths = jax.tree.leaves_with_path(self.games._replace(memory=None))
        return {f"game/{jax.tree_util.keystr(path).lstrip('.')}": leaf for path, leaf in paths} | {
            "agent/memory": self.games.memory
        }

    def _games(self) -> Iterator[State]:
        arrays = {name: np.array(leaf) for name, leaf in self._leaves().items()}
        return ({name: array[env, ...] for name, array in arrays.items()} for env in range(len(self.envs)))

    def _load_games(self, games: list[State]) -> list[int]:
        leaves = self._leaves()
        found = {name: np.shape(value) for name, value in games[0].items()}
        wanted = {name: leaf.shape[1:] for name, leaf in leaves.items()}
        if changed := [name for name in found | wanted if found.get(name) != wanted.get(name)]:
            raise ValueError(
                f"The state of {self.agent.settings.env.id} has changed since the checkpoint: {changed[0]} has shape "
                f"{found.get(changed[0])} there, and {wanted.get(changed[0])} now. Undo that, or choose another --out."
            )
        loaded = [jnp.array(np.stack([game[name] for game in games]), leaf.dtype) for name, leaf in leaves.items()]
        self.games = jax.tree.unflatten(jax.tree.structure(self.games), loaded)
        return []
