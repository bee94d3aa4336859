"""The device driver: many whole rounds in one compiled call."""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.optim.branching import no_branches
from accel_opt.optim.state import LearnerState
from accel_opt.rl import keys
from accel_opt.rl.agents.agent import Agent, AgentState, Plan, Rollout
from accel_opt.rl.drivers import games
from accel_opt.rl.drivers.driver import Chunk, Driver, record
from accel_opt.rl.drivers.games import Games
from accel_opt.rl.envs.device import CheckedEnv
from accel_opt.rl.envs.masks import no_action
from accel_opt.rl.faults import UnfitError, raise_together, unfit_error, unfit_message
from accel_opt.rl.repeating import repeat
from accel_opt.rl.seeds import Stream
from accel_opt.rl.state import State
from accel_opt.sync import timing

_MOST_ROUNDS = 4096
# On a GPU a call has about so many steps and updates in a row, which is enough to hide its launch.
_STEPS_PER_CALL = 128
_MOST_PARTS, _PART_BYTES = 16, 1 << 20


def size_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


class Given(NamedTuple):
    """This rank's random streams, and the run's numbers. As arguments, they leave the program the same for all."""

    acting: np.ndarray
    envs: np.ndarray
    learning: np.ndarray
    hyperparameters: Plan


class _Carry(NamedTuple):
    state: AgentState
    games: Games
    #: Whether every rank's numbers in the latest rollout were finite.
    fit: jax.Array
    rounds: jax.Array
    records: jax.Array


class DeviceDriver(Driver):
    """One program serves any number of rounds, so how a run is cut into calls changes no bit of its result.

    On a CPU it is a loop that ends when they are done. A GPU would make the host wait at each turn of such a loop. So
    there a call has a fixed number of rounds, of which those too many change nothing, and a chunk queues many calls.
    """

    games: Games
    #: A chunk cannot be interrupted, and the log and the progress bar wait for it.
    seconds_per_chunk = 0.25

    def __init__(self, agent: Agent, start: int, env: CheckedEnv, like: "DeviceDriver | None" = None) -> None:
        """It runs the programs of ``like``, with whose agent this one must be shared."""
        super().__init__(agent, start)
        self._env, self._fixed = env, not cpu.in_use()
        #: A round's record ends with so many totals of its episodes.
        self._own_columns = 3 + 2 * len(env.reported)
        streams = self._acting_words, self._words(Stream.TRAINING_ENV), self._learning_words
        self.given = Given(*streams, self._hyperparameters)
        #: The most rounds in one call.
        self.rounds_per_call = _MOST_ROUNDS
        if self._fixed:
            self.rounds_per_call = max(1, _STEPS_PER_CALL // (agent.round_length + agent.round_updates))
        self._begin: Callable[..., Games] = like._begin if like else jax.jit(self._trace_begin)
        self._rounds: Any = like._rounds if like else agent.learner.outermost(self.trace_rounds, donate_argnums=(0, 1))
        self.games, self._pace = self._begin(self._words(Stream.FIRST_RESET) ^ keys.counters(np.array(start))), 1

    @property
    def envs_per_part(self) -> int:
        """A part is copied as it is written, so a large state has many. Each costs a wait for the disk."""
        size = size_of((self.games, getattr(self.state, "replay", None)))
        return math.ceil(len(self.envs) / min(1 + size // _PART_BYTES, _MOST_PARTS))

    def _trace_begin(self, words: jax.Array) -> Games:
        return games.begin(self._env, keys.typed(words), self.agent.memory_size)

    def _trace_play(
        self, learner: LearnerState, before: Games, given: Given, plan: Plan, counter: jax.Array
    ) -> tuple[Games, Rollout, jax.Array]:
        act, split = functools.partial(self.agent.act, learner), self.agent.learner.split
        noise = self._noise(split(given.acting), given.hyperparameters | plan, counter)
        return games.play(self._env, act, split(before), split(given.envs) ^ counter, noise)

    def _trace_round(
        self, carry: _Carry, wanted: jax.Array | bool, given: Given, plan: Plan, counter: jax.Array
    ) -> _Carry:
        agent, state = self.agent, carry.state
        after, rollout, episodes = self._trace_play(state.learner, carry.games, given, plan, counter)
        fit = games.is_fit(agent.spaces, rollout, after)
        if agent.group.size > 1:
            learner, everyone = agent.learner.gather(state.learner, fit.astype(np.float32))
            state, fit = state._replace(learner=learner), everyone.all()

        def learn(_: jax.Array, carry: _Carry) -> _Carry:
            state, figures = agent.learn(carry.state, rollout, given.hyperparameters | plan, given.learning ^ counter)
            row = jnp.concatenate([record(agent, state, figures), episodes])
            records = jax.lax.dynamic_update_index_in_dim(carry.records, row, carry.rounds, 0)
            return _Carry(state, after, carry.fit, carry.rounds + 1, records)

        carry = carry._replace(state=state, fit=jnp.where(wanted, fit, carry.fit))
        return repeat((wanted & fit).astype(np.int32), learn, carry, most=1)

    def trace_rounds(
        self,
        state: AgentState,
        start: Games,
        fit: jax.Array,
        rounds: jax.Array,
        given: Given,
        plans: Plan,
        counters: jax.Array,
    ) -> _Carry:
        """A call's program. It takes what ``arguments`` gives."""

        def goes_on(carry: _Carry) -> jax.Array:
            return (carry.rounds < rounds) & carry.fit & (carry.state.learner.fault == 0)

        def advance(carry: _Carry) -> _Carry:
            plan, counter = jax.tree.map(lambda rows: rows[carry.rounds], (plans, counters))
            return self._trace_round(carry, goes_on(carry) if self._fixed else True, given, plan, counter)

        records = jnp.zeros((len(counters), self._record_length + self._own_columns), np.float32)
        carry = _Carry(state, start, fit, jnp.int32(0), records)
        if self._fixed:
            with no_branches():
                return jax.lax.fori_loop(0, len(counters), lambda _, carry: advance(carry), carry)
        return jax.lax.while_loop(goes_on, advance, carry)

    def arguments(self, fit: jax.Array | np.bool_, plans: Plan, counters: np.ndarray) -> tuple[object, ...]:
        padded = jax.tree.map(lambda rows: np.resize(rows, (self.rounds_per_call, *rows.shape[1:])), (plans, counters))
        return self.state, self.games, fit, np.int32(len(counters)), self.given, *padded

    def pace(self) -> int:
        # Rounds without updates say nothing of how long the others take.
        idle = (self.agent.warm_up - self.own_steps - 1) // self.steps_per_round
        pace = min(self._pace, idle) if idle > 0 else self._pace
        return max(1, pace // self.rounds_per_call) * self.rounds_per_call if self._fixed else pace

    def run(self, steps: int, rounds: int) -> Chunk:
        began, (plans, counters) = time.monotonic(), self._plans(steps, rounds)
        fit: jax.Array | np.bool_ = np.bool_(True)
        results = []
        with timing.Activity("compiled"):
            for first in range(0, rounds, self.rounds_per_call):
                own = jax.tree.map(operator.itemgetter(slice(first, first + self.rounds_per_call)), (plans, counters))
                self.state, self.games, fit, *written = self._rounds(*self.arguments(fit, *own))
                results.append(written)
            records = np.concatenate([rows[:done] for done, rows in jax.device_get(results)])
        return self._taken(steps, plans, counters, records, time.monotonic() - began)

    def _taken(self, steps: int, plans: Plan, counters: np.ndarray, records: np.ndarray, seconds: float) -> Chunk:
        """``records`` are of those of the planned rounds that were taken, in so many seconds."""
        warming = self.own_steps < self.agent.warm_up
        if not len(records):
            error = self._unfit(steps, *jax.tree.map(lambda rows: rows[0], (plans, counters)))
            raise_together(self.agent.group, error, "the end of a rollout")
            raise UnfitError(f"{self.agent.settings.env.id} gave NaN or infinity just after step {steps:,}.")
        affordable = int(len(counters) * self.seconds_per_chunk / seconds)
        self._pace = max(1, min(affordable, 8 * self._pace, _MOST_ROUNDS))
        learned, episodes = np.hsplit(records, [self._record_length])
        chunk = self._chunk(learned, plans, episodes.T, self._env.reported)
        if warming and self.own_steps + self.steps_per_round >= self.agent.warm_up:
            self._pace = 1
        return chunk

    def _unfit(self, steps: int, plan: Plan, counter: np.ndarray) -> UnfitError | None:
        """Plays the round again to find the place, so that the rounds that go well need not look for it."""

        def find(*arguments: Any) -> tuple[games.Unfit, jax.Array | None]:
            after, rollout, _ = self._trace_play(*arguments)
            return games.first_unfit(rollout, after), games.allowing(spaces, rollout, after) if spaces.mask else None

        spaces, count = self.agent.spaces, self.agent.settings.env.count
        found, allowing = self.agent.learner.jit(find)(self.state.learner, self.games, self.given, plan, counter)
        value = float(found.value)
        for t, env, factor in [] if allowing is None else np.argwhere(~np.asarray(allowing)).tolist():
            if math.isfinite(value) or t < found.time:
                return UnfitError(unfit_message(self._env_name(env), *no_action(spaces, factor), steps + t * count))
        if math.isfinite(value):
            return None
        who, step = self._env_name(int(found.env)), steps + int(found.time) * count
        if self._env.may_wrap and math.isnan(value) and not found.is_observation:
            return UnfitError(
                f"{who} gave an integer observation that its space's dtype cannot hold, or the reward nan, at step "
                f"{step:,}. Nothing was learned from it. Fix the environment, or widen the space's dtype."
            )
        return unfit_error(who, is_observation=bool(found.is_observation), value=value, step=step)

    def _leaves(self) -> dict[str, jax.Array]:
        paths = jax.tree.leaves_with_path(self.games._replace(memory=None))  # type: ignore[arg-type]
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
