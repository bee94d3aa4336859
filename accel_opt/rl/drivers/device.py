"""The device driver: many whole rounds in one compiled call."""

import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.rl import keys
from accel_opt.rl.agents.agent import Agent, AgentState, Plan, Rollout, repeat
from accel_opt.rl.drivers import games
from accel_opt.rl.drivers.driver import Chunk, Driver, record
from accel_opt.rl.envs.device import CheckedEnv
from accel_opt.rl.faults import UnfitError, raise_together, unfit_error
from accel_opt.rl.seeds import Stream
from accel_opt.rl.state import State
from accel_opt.sync import timing

# A call cannot be interrupted, and the log and the progress bar wait for it.
_SECONDS_PER_CALL = 0.25
_MOST_ROUNDS = 4096
_MOST_PARTS = 16
# A round's record ends with its episodes' three totals.
_OWN_COLUMNS = 3


class _Carry(NamedTuple):
    rounds: jax.Array
    state: AgentState
    games: games.Games
    records: jax.Array
    #: Whether every rank's numbers in the latest rollout were finite.
    fit: jax.Array


class DeviceDriver(Driver):
    """One program serves any number of rounds, so how a run is cut into calls changes no bit of its result."""

    def __init__(self, agent: Agent, start: int, env: CheckedEnv) -> None:
        super().__init__(agent, start)
        self._env, self._env_words = env, self._words(Stream.TRAINING_ENV)
        self.envs_per_part = math.ceil(len(self.envs) / _MOST_PARTS)
        begin = jax.jit(lambda words: games.begin(env, keys.typed(words), agent.memory_size))
        self.games = begin(self._words(Stream.FIRST_RESET) ^ keys.counters(np.array(start)))
        self._rounds, self._pace = agent.learner.outermost(self._trace_rounds, donate_argnums=(0, 1)), 1

    def _trace_play(
        self, state: AgentState, before: games.Games, plan: Plan, counter: jax.Array
    ) -> tuple[games.Games, Rollout, jax.Array]:
        act, for_envs = functools.partial(self.agent.act, state.learner), self._env_words ^ counter
        return games.play(self._env, act, before, for_envs, self._noise(plan, counter))

    def _trace_round(self, carry: _Carry, plan: Plan, counter: jax.Array) -> _Carry:
        agent, state = self.agent, carry.state
        after, rollout, episodes = self._trace_play(state, carry.games, plan, counter)
        fit = games.is_fit(rollout, after)
        if agent.group.size > 1:
            learner, everyone = agent.learner.gather(state.learner, fit.astype(np.float32))
            state, fit = state._replace(learner=learner), everyone.all()

        def learn(_: jax.Array, carry: _Carry) -> _Carry:
            state, figures = agent.learn(carry.state, rollout, plan, self._learning_words ^ counter)
            row = jnp.concatenate([record(state, figures), episodes])
            records = jax.lax.dynamic_update_index_in_dim(carry.records, row, carry.rounds, 0)
            return _Carry(carry.rounds + 1, state, after, records, carry.fit)

        # A loop of one turn or none updates the replay in place, where a conditional would copy it.
        return repeat(fit.astype(np.int32), learn, carry._replace(state=state, fit=fit))

    def _trace_rounds(
        self, state: AgentState, start: games.Games, rounds: jax.Array, plans: Plan, counters: jax.Array
    ) -> _Carry:
        def advance(carry: _Carry) -> _Carry:
            return self._trace_round(carry, *jax.tree.map(lambda rows: rows[carry.rounds], (plans, counters)))

        records = jnp.zeros((len(counters), self._record_length + _OWN_COLUMNS), np.float32)
        carry = _Carry(jnp.int32(0), state, start, records, jnp.bool_(True))
        return jax.lax.while_loop(
            lambda carry: (carry.rounds < rounds) & carry.fit & (carry.state.learner.fault == 0), advance, carry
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
            done, self.state, self.games, written, _ = self._rounds(self.state, self.games, np.int32(rounds), *padded)
            records = np.asarray(written)[: int(done)]
        if not len(records):
            error = self._unfit(steps, *jax.tree.map(lambda rows: rows[0], (plans, counters)))
            raise_together(self.agent.group, error, "the end of a rollout")
            raise UnfitError(f"{self.agent.settings.env.id} gave NaN or infinity just after step {steps:,}.")
        affordable = int(rounds * _SECONDS_PER_CALL / (time.monotonic() - began))
        self._pace = max(1, min(affordable, 8 * self._pace, _MOST_ROUNDS))
        chunk = self._chunk(records[:, :-_OWN_COLUMNS], plans, records[:, -_OWN_COLUMNS:].T)
        if warming and self.own_steps + self.steps_per_round >= self.agent.warm_up:
            self._pace = 1
        return chunk

    def _unfit(self, steps: int, plan: Plan, counter: np.ndarray) -> UnfitError | None:
        """Plays the round again to find the place, so that the rounds that go well need not look for it."""

        def find(state: AgentState, before: games.Games, plan: Plan, counter: jax.Array) -> games.Unfit:
            after, rollout, _ = self._trace_play(state, before, plan, counter)
            return games.first_unfit(rollout, after)

        found = self.agent.learner.jit(find)(self.state, self.games, plan, counter)
        if math.isfinite(value := float(found.value)):
            return None
        who, step = self._env_name(int(found.env)), steps + int(found.time) * self.agent.settings.env.count
        return unfit_error(who, is_observation=bool(found.is_observation), value=value, step=step)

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
