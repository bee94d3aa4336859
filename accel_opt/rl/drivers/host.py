"""The host driver: Gymnasium environments step between compiled calls."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.staging import Stage
from accel_opt.optim.state import LearnerState
from accel_opt.rl.agents.agent import Agent, AgentState, Plan, Rollout
from accel_opt.rl.drivers.driver import Chunk, Driver, record
from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.faults import raise_together
from accel_opt.rl.sampler import Played, Sampler
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync import timing

_STEPS_AHEAD = 256


class Round(NamedTuple):
    """What is known of one before it begins."""

    #: Its plan, as arrays of one entry.
    plans: Plan
    counter: np.ndarray
    noise: np.ndarray


class Acting(NamedTuple):
    """A round's steps, with what the agent noted and remembered."""

    played: Played
    notes: np.ndarray
    memory: np.ndarray


class HostDriver(Driver):
    def __init__(self, agent: Agent, start: int, sampler: Sampler) -> None:
        super().__init__(agent, start)
        self.sampler, learner = sampler, agent.learner
        self._memory = np.zeros((len(self.envs), agent.memory_size), np.float32)
        self._act = jax.jit(self._trace_act, compiler_options=learner.compiler_options)
        self._draw = jax.jit(jax.vmap(self._trace_draw))
        self._learn = learner.outermost(self._trace_learn, donate_argnums=0)
        self._acting, self._drawing, self._learning = Stage(), Stage(), Stage()
        self._prepared: dict[tuple[int, int], Round] = {}

    def _trace_act(
        self, learner: LearnerState, observations: jax.Array, noise: jax.Array, *recurrent: jax.Array
    ) -> jax.Array:
        """One array comes back sooner than three."""
        first, memory = recurrent or (jnp.zeros(len(noise), bool), jnp.zeros((len(noise), 0)))
        actions, memory, notes = self.agent.act(learner, observations, first, memory, noise)
        return jnp.concatenate([actions.reshape(len(noise), -1), memory, notes], axis=1, dtype=np.float32)

    def _trace_draw(self, plan: Plan, counter: jax.Array) -> jax.Array:
        return self._noise(self._acting_words, self._hyperparameters | plan, counter)

    def _trace_learn(
        self, state: AgentState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        """The hyperparameters are constants here, as each argument would cost every round a little."""
        state, figures = self.agent.learn(state, rollout, self._hyperparameters | plan, key)
        return state, record(self.agent, state, figures)

    def _round(self, steps: int, own_steps: int) -> Round:
        """That which starts at these counts. Short ones are planned many at a time."""
        if (steps, own_steps) not in self._prepared:
            # An async worker cannot know the run's count ahead.
            rounds = max(1, _STEPS_AHEAD // self.agent.round_length) if self.agent.learner.traceable else 1
            plans, counters = self._plans(steps, rounds, own_steps - self.own_steps)
            noise = np.asarray(self._draw(*self._drawing.tree((plans, counters))))
            self._prepared = {
                (steps + n * self.steps_per_round, own_steps + n * self.steps_per_round): Round(
                    {name: values[n : n + 1] for name, values in plans.items()}, counters[n], noise[n]
                )
                for n in range(rounds)
            }
        return self._prepared.pop((steps, own_steps))

    def run(self, steps: int, rounds: int) -> Chunk:
        assert rounds == 1
        planned = self._round(steps, self.own_steps)
        with timing.Activity("environment"):
            rollout = self._rollout(steps, lambda: self._play(self.state.learner, planned.noise, timing.switch))
        return self._learned(rollout, planned)

    def _play(self, learner: LearnerState, noise: np.ndarray, turn_to: Callable[[str], object]) -> Acting:
        """It changes nothing that a checkpoint holds. ``turn_to`` is told of each change of activity."""
        agent, width = self.agent, math.prod(self.agent.spaces.action_shape)
        acted = np.empty((len(noise) + 1, len(self.envs), width + agent.memory_size + agent.notes_size), np.float32)
        memory, notes = acted[..., width : width + agent.memory_size], acted[1:, :, width + agent.memory_size :]
        memory[0], actions = self._memory, acted[1:, :, :width] if agent.spaces.action_shape else acted[1:, :, 0]

        def policy(t: int, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            turn_to("inference")
            arguments = [observations, noise[t], *([first, memory[t]] if agent.memory_size else [])]
            acted[t + 1] = self._act(learner, *self._acting(arguments))
            turn_to("environment")
            return actions[t]

        return Acting(self.sampler.play(policy, len(noise)), notes, memory)

    def _rollout(self, steps: int, play: Callable[[], Acting]) -> Rollout:
        """Collective. What ``play`` returns is kept, if every rank's is fit."""
        error = None
        try:
            played, notes, memory = play()
        except UnfitValueError as found:
            error = found.named(self._env_name(found.env), steps + found.time * self.agent.settings.env.count)
        raise_together(self.agent.group, error, "the end of a rollout")
        kept, self._memory = self.sampler.keep(played), memory[-1]
        columns = kept.observations[:-1], kept.first[:-1], kept.actions, notes, kept.rewards
        return Rollout(*columns, kept.terminated, kept.truncated, kept.reached(), memory)  # type: ignore[arg-type]

    def _learned(self, rollout: Rollout, planned: Round) -> Chunk:
        plan = {name: values[0, ...] for name, values in planned.plans.items()}
        with timing.Activity("gradient"):
            learned = self.learn(rollout, plan, self._learning_words ^ planned.counter)
        episodes, reported = self.sampler.take_episodes(), collections.defaultdict(list)
        totals = [len(episodes), sum(each.score for each in episodes), sum(each.length for each in episodes)]
        for episode in episodes:
            for name, value in episode.report.items():
                reported[name].append(value)
        for values in reported.values():
            totals += [sum(values), len(values)]
        return self._chunk(learned[None], planned.plans, np.array(totals, float)[:, None], list(reported))

    def learn(self, rollout: Rollout, plan: Plan, key: np.ndarray) -> np.ndarray:
        """Returns the round's record."""
        if self.agent.traceable:
            self.state, learned = self._learn(self.state, *self._learning.tree((rollout, plan, key)))
        else:
            self.state, learned = self._trace_learn(self.state, rollout, plan, key)  # type: ignore[arg-type]
        return np.asarray(learned)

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
