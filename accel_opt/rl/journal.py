"""What it takes to bring an environment back without pickle: its latest seed, and its actions since."""

import numpy as np

from accel_opt.rl.state import State

_LEAST_ROOM = 1024


class Journal:
    def __init__(self, count: int) -> None:
        #: For each environment: how often it has been seeded anew, and its steps and score since.
        self._seedings, self._steps, self._scores = np.zeros(count, int), np.zeros(count, int), np.zeros(count)
        #: By time and environment. The rows from ``_end`` on are free.
        self._actions, self._end = np.zeros((0, count), np.int32), 0

    def add(self, actions: np.ndarray, scores: np.ndarray) -> None:
        """Actions by time and environment, and what each environment scored with them."""
        if self._end + len(actions) > len(self._actions):
            self._make_room(actions)
        self._actions[self._end : self._end + len(actions)] = actions
        self._end += len(actions)
        self._steps += len(actions)
        self._scores += scores

    def _make_room(self, actions: np.ndarray) -> None:
        """Drops what no environment needs any more. The room doubles, so a long episode is seldom copied."""
        kept = int(self._steps.max())
        larger = np.empty((max(2 * kept + len(actions), _LEAST_ROOM), *actions.shape[1:]), actions.dtype)
        if kept:
            larger[:kept] = self._actions[self._end - kept : self._end]
        self._actions, self._end = larger, kept

    def reseeded(self, env: int, steps: int, score: float) -> None:
        """The environment got a new seed so many steps ago, and has scored so much since."""
        self._seedings[env] += 1
        self._steps[env], self._scores[env] = steps, score

    def entry(self, env: int) -> State:
        since = self._actions[self._end - self._steps[env] : self._end, env]
        return {"seeding": int(self._seedings[env]), "actions": since, "score": float(self._scores[env])}

    def load(self, entries: list[State]) -> None:
        """Go on from an entry for each environment."""
        longest = max((entry["actions"] for entry in entries), key=len)
        self._actions = np.zeros((len(longest), len(entries), *longest.shape[1:]), longest.dtype)
        self._end = len(longest)
        for env, entry in enumerate(entries):
            self._seedings[env], self._scores[env] = entry["seeding"], entry["score"]
            self._steps[env] = steps = len(entry["actions"])
            if steps:
                self._actions[-steps:, env] = entry["actions"]
