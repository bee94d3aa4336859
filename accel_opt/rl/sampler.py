"""Steps a rank's environments with a policy, and keeps what happened."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from accel_opt.rl.envs.interface import Envs, Report
from accel_opt.rl.envs.screening import UnfitValueError, screen, screen_step
from accel_opt.rl.journal import Journal
from accel_opt.rl.state import State, inside, nested

#: (time, the environments' observations, whether each begins an episode) -> their actions
Policy = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Arrays of (time, environment). ``observations`` and ``first`` have one more row, for what came after."""

    observations: np.ndarray
    first: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: The true last observation of each episode that ended, by time and then by environment.
    finals: dict[int, dict[int, np.ndarray]]

    @property
    def ended(self) -> np.ndarray:
        return self.first[1:]

    def reached(self) -> np.ndarray:
        """The observations that the steps led to, before any reset."""
        reached = self.observations[1:].copy() if self.finals else self.observations[1:]
        for t, ended in self.finals.items():
            for env, final in ended.items():
                reached[t, env] = final
        return reached


@dataclasses.dataclass(frozen=True)
class Episode:
    env: int
    score: float
    length: int
    report: Report


class Played(NamedTuple):
    """A rollout, with those fields of its steps that only the sampler needs."""

    rollout: Rollout
    scores: np.ndarray
    game_over: np.ndarray
    reseeded: np.ndarray
    reports: dict[int, Mapping[int, Report]]


class Sampler:
    def __init__(self, envs: Envs) -> None:
        self._envs, self.spaces, self.time_limited, self.count = envs, envs.spaces, envs.time_limited, envs.count
        try:
            self.observations = envs.reset()
        except BaseException:
            self.close()
            raise
        self._first = np.ones(self.count, bool)
        #: The score and length so far of each environment's game.
        self.scores, self.lengths = np.zeros(self.count), np.zeros(self.count, int)
        self._episodes: list[Episode] = []
        self._journal = Journal(self.count)

    def collect(self, policy: Policy, steps: int) -> Rollout:
        return self.keep(self.play(policy, steps))

    def play(self, policy: Policy, steps: int) -> Played:
        """Until the steps are kept, ``env_state`` is still that from before them, and no more may be taken.

        A value that is unfit raises UnfitValueError.
        """
        screen(self.observations, is_observation=True)
        shape, spaces = (steps, self.count), self.spaces
        observations = np.empty((steps + 1, *self.observations.shape), spaces.observation_dtype)
        first = np.empty((steps + 1, self.count), bool)
        observations[0], first[0] = self.observations, self._first
        actions = np.empty((*shape, *spaces.action_shape), spaces.action_dtype)
        rewards, scores = np.empty(shape, np.float32), np.empty(shape)
        terminated, truncated, over, reseeded = [np.empty(shape, bool) for _ in range(4)]
        finals, reports = {}, {}
        for t in range(steps):
            actions[t] = policy(t, observations[t], first[t])
            try:
                screen_step(step := self._envs.step(actions[t]))
            except UnfitValueError as found:
                found.time = t + 1
                raise
            observations[t + 1], first[t + 1] = step.observations, step.terminated | step.truncated
            rewards[t], terminated[t], truncated[t] = step.rewards, step.terminated, step.truncated
            scores[t], over[t], reseeded[t] = step.scores, step.game_over, step.reseeded
            if step.finals:
                finals[t], reports[t] = step.finals, step.reports
        rollout = Rollout(observations, first, actions, rewards, terminated, truncated, finals)
        return Played(rollout, scores, over, reseeded, reports)

    def keep(self, played: Played) -> Rollout:
        """The steps now count as taken. A game is over, or seeded anew, only where an episode ended."""
        rollout, scores, over, reseeded, reports = played
        self.observations, self._first = rollout.observations[-1], rollout.first[-1]
        sums, steps = scores.sum(axis=0), len(scores)
        self.scores += sums
        self.lengths += steps
        self._journal.add(rollout.actions, sums)
        for t, ended in rollout.finals.items():
            for env in sorted(ended):
                later, left = sum(scores[t + 1 :, env].tolist()), steps - t - 1
                if over[t, env]:
                    score, length = self.scores[env] - later, self.lengths[env] - left
                    self._episodes.append(Episode(env, score, length, reports[t].get(env, {})))
                    self.scores[env], self.lengths[env] = later, left
                if reseeded[t, env]:
                    self._journal.reseeded(env, left, later)
        return rollout

    def take_episodes(self) -> list[Episode]:
        """The whole games that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def env_state(self, env: int) -> State:
        game = {"score": float(self.scores[env]), "length": int(self.lengths[env]), "first": bool(self._first[env])}
        return game | {"observation": np.array(self.observations[env])} | nested("journal", self._journal.entry(env))

    def restore(self, states: Sequence[State]) -> list[int]:
        """Bring back every environment. Returns those that came back otherwise or too slowly, and begin a new game."""
        entries = [inside("journal", state) for state in states]
        outcomes = self._envs.retrace({env: (entry["seeding"], entry["actions"]) for env, entry in enumerate(entries)})
        lost = []
        for env, (state, entry) in enumerate(zip(states, entries, strict=True)):
            observation, score = outcomes[env]
            # The journal sums in another order.
            same_score = math.isclose(score, entry["score"], rel_tol=1e-6, abs_tol=1e-6)
            if same_score and np.array_equal(observation, state["observation"], equal_nan=True):
                self.observations[env], self._first[env] = observation, state["first"]
                self.scores[env], self.lengths[env] = state["score"], state["length"]
            else:
                entry.update(seeding=entry["seeding"] + 1, actions=entry["actions"][:0], score=0.0)
                lost.append(env)
        if fresh := {env: (entries[env]["seeding"], entries[env]["actions"]) for env in lost}:
            for env, (observation, _) in self._envs.retrace(fresh).items():
                self.observations[env] = observation
        self._journal.load(entries)
        return lost

    def close(self) -> None:
        self._envs.close()
