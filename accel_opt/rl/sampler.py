"""Steps a rank's environments with a policy, and keeps what happened."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from accel_opt.rl.envs.interface import Envs, Outcome, Plans, Step
from accel_opt.rl.envs.screening import UnfitValueError, screen, screen_step
from accel_opt.rl.journal import Journal
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync import timing

#: (time, which environments, their observations, whether each begins an episode) -> their actions
Policy = Callable[[int, slice, np.ndarray, np.ndarray], np.ndarray]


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


class Sampler:
    """With several groups of environments, each steps while the policy runs for the next."""

    def __init__(self, groups: Sequence[Envs]) -> None:
        ends = list(itertools.accumulate(group.count for group in groups))
        self._groups = list(zip(groups, itertools.starmap(slice, itertools.pairwise([0, *ends])), strict=True))
        self.spaces, self.time_limited, self.count = groups[0].spaces, groups[0].time_limited, ends[-1]
        try:
            self.observations = np.concatenate([group.reset() for group in groups])
        except BaseException:
            self.close()
            raise
        self._first = np.ones(self.count, bool)
        #: The score and length so far of each environment's game.
        self.scores, self.lengths = np.zeros(self.count), np.zeros(self.count, int)
        self._episodes: list[Episode] = []
        self._journal = Journal(self.count)

    def collect(self, policy: Policy, steps: int, confirm: Callable[[], None] = lambda: None) -> Rollout:
        """``confirm`` is called after the last step, and may raise. A value that is unfit raises UnfitValueError.

        After an exception, ``env_state`` is still that from before the call, and no more steps may be taken.
        """
        screen(self.observations, is_observation=True)
        shape, spaces = (steps, self.count), self.spaces
        observations = np.empty((steps + 1, *self.observations.shape), spaces.observation_dtype)
        first = np.empty((steps + 1, self.count), bool)
        observations[0], first[0] = self.observations, self._first
        actions = np.empty(shape, np.int32) if spaces.discrete else np.empty((*shape, spaces.action_size), np.float32)
        rewards, scores = np.empty(shape, np.float32), np.empty(shape)
        terminated, truncated, over, reseeded = [np.empty(shape, bool) for _ in range(4)]
        finals: dict[int, dict[int, np.ndarray]] = {}
        with timing.Activity("environment"):
            for t in range(steps + 1):
                for group, rows in self._groups:
                    if t:
                        step, at = _received(group, rows.start, t), (t - 1, rows)
                        observations[t, rows], first[t, rows] = step.observations, step.terminated | step.truncated
                        rewards[at], terminated[at], truncated[at] = step.rewards, step.terminated, step.truncated
                        scores[at], over[at], reseeded[at] = step.scores, step.game_over, step.reseeded
                        for env, final in step.finals.items():
                            finals.setdefault(t - 1, {})[rows.start + env] = final
                    if t < steps:
                        timing.switch("inference")
                        actions[t, rows] = policy(t, rows, observations[t, rows], first[t, rows])
                        timing.switch("environment")
                        group.send(actions[t, rows])
        confirm()
        self.observations, self._first = observations[-1], first[-1]
        rollout = Rollout(observations, first, actions, rewards, terminated, truncated, finals)
        self._keep_score(rollout, scores, over, reseeded)
        return rollout

    def _keep_score(self, rollout: Rollout, scores: np.ndarray, over: np.ndarray, reseeded: np.ndarray) -> None:
        """A game is over, or seeded anew, only where an episode ended."""
        sums, steps = scores.sum(axis=0), len(scores)
        self.scores += sums
        self.lengths += steps
        self._journal.add(rollout.actions, sums)
        for t, ended in rollout.finals.items():
            for env in sorted(ended):
                later, left = sum(scores[t + 1 :, env].tolist()), steps - t - 1
                if over[t, env]:
                    self._episodes.append(Episode(env, self.scores[env] - later, self.lengths[env] - left))
                    self.scores[env], self.lengths[env] = later, left
                if reseeded[t, env]:
                    self._journal.reseeded(env, left, later)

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
        outcomes = self._retrace({env: (entry["seeding"], entry["actions"]) for env, entry in enumerate(entries)})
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
        fresh = self._retrace({env: (entries[env]["seeding"], entries[env]["actions"]) for env in lost})
        for env, (observation, _) in fresh.items():
            self.observations[env] = observation
        self._journal.load(entries)
        return lost

    def _retrace(self, plans: Plans) -> dict[int, Outcome]:
        asked = []
        for group, rows in self._groups:
            if own := {env - rows.start: plan for env, plan in plans.items() if rows.start <= env < rows.stop}:
                asked.append((rows.start, group.retrace(own)))
        return {first + n: outcome for first, outcomes in asked for n, outcome in outcomes}

    def close(self) -> None:
        for group, _ in self._groups:
            group.close()


def _received(group: Envs, first_env: int, time: int) -> Step:
    try:
        screen_step(step := group.receive())
    except UnfitValueError as found:
        found.env, found.time = first_env + found.env, time
        raise
    return step
