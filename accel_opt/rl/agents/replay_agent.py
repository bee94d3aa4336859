"""What the agents that learn from a replay do alike: they add each rollout to it, and draw bursts of minibatches."""

import abc
import functools
from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar

import jax
import numpy as np

from accel_opt import schedules
from accel_opt.optim.state import LearnerState
from accel_opt.rl import keys
from accel_opt.rl.agents.agent import Agent, AgentState, Figures, Placement, Plan, Rollout
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.repeating import repeat
from accel_opt.rl.replay.choosing import make_store
from accel_opt.rl.replay.store import Batch, Store, Transitions
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.replay import ReplaySettings
from accel_opt.rl.state import State, inside, nested


class ReplayState(AgentState, Protocol):
    @property
    def replay(self) -> Any: ...


S = TypeVar("S", bound=ReplayState)


class ReplayAgent(Agent[S]):
    options: ReplaySettings
    replay: Store[Any]

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        options = self.options
        self.round_length = max(1, options.train_every // settings.env.count)
        #: This rank's rows of a minibatch.
        self.batch_size = len(group.share(options.batch_size))
        self._most_bursts = -(-self.round_length * settings.env.count // options.train_every)

    def start_replay(self, placement: Placement) -> None:
        """For ``start`` to call, once it has made the learner."""
        self._on_host = placement.replay_on_host
        self.replay = self._store()
        self._observed = self.learner.jit(self.observed, donate_argnums=0)
        self._reweighed = self.learner.jit(self._trace_reweighed, donate_argnums=0)
        self._no_figures = Figures(*np.zeros((2, len(self.figure_names)), np.float32))

    def _store(self) -> Store[Any]:
        return make_store(self.settings, self.spaces, self.n_envs, self.round_length, on_host=self._on_host)

    def shared_with(self, settings: AgentSettings) -> Self:
        other = super().shared_with(settings)
        other.replay = other._store()
        return other

    @property
    def warm_up(self) -> int:
        return max(self.options.learning_starts, self.options.n_step * self.settings.env.count)

    @property
    def traceable(self) -> bool:
        return super().traceable and not self._on_host

    @property
    def round_updates(self) -> int:
        return self._most_bursts * self.options.updates

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        """Every rank counts the same steps, so all start learning together."""
        after = own_steps + self.round_length * self.settings.env.count
        beta = schedules.linear(steps=self.settings.total_steps, start=self.options.priority_beta, end=1)
        return super().plan(steps, own_steps) | {
            "beta": beta(steps),  # type: ignore[arg-type]
            "bursts": np.where(after < self.warm_up, 0, periods_passed(own_steps, after, self.options.train_every)),
        }

    def learn(self, state: S, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[S, Figures]:
        ends = rollout.terminated, rollout.truncated
        steps = Transitions(rollout.observations, rollout.actions, rollout.rewards, *ends, rollout.reached)
        state = state._replace(replay=self.replay.add(state.replay, steps))
        if self.normalizer:
            state = self._observed(state, rollout.observations)
        draw_and_burst = functools.partial(self._draw_and_burst, plan, key)
        return repeat(plan["bursts"], draw_and_burst, (state, self._no_figures), most=self._most_bursts)

    def _draw_and_burst(
        self, plan: Plan, key: jax.Array, index: jax.Array, carry: tuple[S, Figures]
    ) -> tuple[S, Figures]:
        """A burst's minibatches are drawn together, so their priorities change after it."""
        (state, earlier), replay, shape = carry, carry[0].replay, (self.options.updates, self.batch_size)
        batch = self.replay.sample(replay, keys.nth(key, 2 * index), shape, plan["beta"])
        if self.options.prioritized and self.group.size > 1:
            chances = self.replay.chances(replay, batch.indices)
            learner, importance = self._reweighed(state.learner, chances, plan["beta"])
            state, batch = state._replace(learner=learner), batch._replace(weights=importance)
        own_key = keys.nth(key, 2 * index + 1)
        state, priorities, figures = self.burst(state._replace(replay=None), batch, plan, index, own_key)
        state = state._replace(replay=self.replay.update_priorities(replay, batch.indices, priorities))
        return state, Figures(earlier.totals + figures.totals, earlier.terms + figures.terms)

    @abc.abstractmethod
    def burst(
        self, state: S, batch: Batch, plan: Plan, index: jax.Array, key: jax.Array
    ) -> tuple[S, jax.Array, Figures]:
        """An update for each minibatch along the first axis. It also returns the transitions' new priorities.

        ``index`` counts the round's bursts, and ``key`` has two words for one draw.
        """

    def _trace_reweighed(
        self, learner: LearnerState, chances: jax.Array, beta: jax.Array
    ) -> tuple[LearnerState, jax.Array]:
        """The importance weights, over their maximum in each minibatch of all ranks."""
        learner, least = self.learner.gather(learner, chances.min(axis=-1, keepdims=True))
        return learner, (least.min(axis=0) / chances) ** beta

    def env_states(self, state: S) -> Iterator[State]:
        return (nested("replay", ring) for ring in self.replay.env_states(state.replay))

    def restored(self, common: State, envs: Iterator[State] | None) -> S:
        state = super().restored(common, envs)
        if envs is None:
            return state
        state = state._replace(replay=None)  # Or there would be two in memory.
        return state._replace(replay=self.replay.restored(inside("replay", env) for env in envs))

    def cut_short(self, state: S, env: int) -> S:
        return state._replace(replay=self.replay.cut_short(state.replay, env))
