"""The host driver: Gymnasium environments step between compiled calls."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.staging import Stage
from accel_opt.optim.state import LearnerState
from accel_opt.rl.agents.agent import Agent, AgentState, Plan, Rollout
from accel_opt.rl.drivers.driver import Chunk, Driver, record
from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.faults import UnfitError, raise_together
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync import timing

_STEPS_AHEAD = 256


class HostDriver(Driver):
    def __init__(self, agent: Agent, start: int, sampler: Sampler) -> None:
        super().__init__(agent, start)
        self.sampler, learner = sampler, agent.learner
        self._memory = np.zeros((len(self.envs), agent.memory_size), np.float32)
        self._action_width = 1 if agent.spaces.discrete else agent.spaces.action_size
        self._act = jax.jit(self._trace_act, compiler_options=learner.compiler_options)
        self._draw = jax.jit(jax.vmap(functools.partial(self._noise, self._acting_words)))
        self._learn = learner.outermost(self._trace_learn, donate_argnums=0)
        self._acting, self._drawing, self._learning = Stage(), Stage(), Stage()
        #: By the counts at which a round starts: its plan, its counter and its noise.
        self._prepared: dict[tuple[int, int], tuple[Plan, np.ndarray, np.ndarray]] = {}

    def _prepare(self, steps: int) -> None:
        """Short rounds are planned many at a time. An async worker cannot know the run's count ahead."""
        rounds = max(1, _STEPS_AHEAD // self.agent.round_length) if self.agent.learner.traceable else 1
        plans, counters = self._plans(steps, rounds)
        noise = np.asarray(self._draw(*self._drawing.tree((plans, counters))))
        self._prepared = {
            (steps + n * self.steps_per_round, self.own_steps + n * self.steps_per_round): (
                {name: values[n : n + 1] for name, values in plans.items()},
                counters[n],
                noise[n],
            )
            for n in range(rounds)
        }

    def _trace_act(
        self, learner: LearnerState, observations: jax.Array, noise: jax.Array, *recurrent: jax.Array
    ) -> jax.Array:
        """One array comes back sooner than three."""
        first, memory = recurrent or (jnp.zeros(len(noise), bool), jnp.zeros((len(noise), 0)))
        actions, memory, notes = self.agent.act(learner, observations, first, memory, noise)
        return jnp.concatenate([actions.reshape(len(noise), -1), memory, notes], axis=1, dtype=np.float32)

    def _trace_learn(
        self, state: AgentState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        state, figures = self.agent.learn(state, rollout, plan, key)
        return state, record(state, figures)

    def run(self, steps: int, rounds: int) -> Chunk:
        assert rounds == 1
        if (steps, self.own_steps) not in self._prepared:
            self._prepare(steps)
        plans, counter, noise = self._prepared.pop((steps, self.own_steps))
        plan, key = {name: values[0, ...] for name, values in plans.items()}, self._learning_words ^ counter
        try:
            rollout = self._collect(noise)
        except UnfitValueError as found:
            self._confirm(found.named(self._env_name(found.env), steps + found.time * self.agent.settings.env.count))
        with timing.Activity("gradient"):
            learned = self.learn(rollout, plan, key)
        episodes = self.sampler.take_episodes()
        totals = len(episodes), sum(each.score for each in episodes), sum(each.length for each in episodes)
        return self._chunk(learned[None], plans, np.array(totals, float)[:, None])

    def _confirm(self, error: UnfitError | None = None) -> None:
        raise_together(self.agent.group, error, "the end of a rollout")

    def learn(self, rollout: Rollout, plan: Plan, key: np.ndarray) -> np.ndarray:
        """Returns the round's record."""
        if self.agent.traceable:
            self.state, learned = self._learn(self.state, *self._learning.tree((rollout, plan, key)))
        else:
            self.state, figures = self.agent.learn(self.state, rollout, plan, key)  # type: ignore[arg-type]
            learned = record(self.state, figures)
        return np.asarray(learned)

    def _collect(self, noise: np.ndarray) -> Rollout:
        agent, learner, width = self.agent, self.state.learner, self._action_width
        acted = np.empty((len(noise) + 1, len(self.envs), width + agent.memory_size + agent.notes_size), np.float32)
        memory, notes = acted[..., width : width + agent.memory_size], acted[1:, :, width + agent.memory_size :]
        memory[0], actions = self._memory, acted[1:, :, 0] if agent.spaces.discrete else acted[1:, :, :width]

        def policy(t: int, rows: slice, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            arguments = [observations, noise[t, rows], *([first, memory[t, rows]] if agent.memory_size else [])]
            acted[t + 1, rows] = self._act(learner, *self._acting(arguments))
            return actions[t, rows]

        steps = self.sampler.collect(policy, len(noise), self._confirm)
        self._memory = memory[-1]
        columns = steps.observations[:-1], steps.first[:-1], steps.actions, notes, steps.rewards
        return Rollout(*columns, steps.terminated, steps.truncated, steps.reached(), memory)  # type: ignore[arg-type]

    def close(self) -> None:
        self.sampler.close()

    def _games(self) -> Iterator[State]:
        for env, memory in enumerate(self._memory):
            yield nested("game", self.sampler.env_state(env)) | {"agent/memory": memory}

    def _load_games(self, games: list[State]) -> list[int]:
        lost = self.sampler.restore([inside("game", game) for game in games])
        self._memory = np.array([game["agent/memory"] for game in games], np.float32)
        self._memory[lost] = 0
        return lost
