"""What it takes to bring an environment back without pickle: its latest seed, and its actions since."""

from typing import Any

import numpy as np

# Rounds only append. After so many, the actions that no environment needs any more are dropped.
_MOST_CHUNKS = 256


class Journal:
    def __init__(self, count: int) -> None:
        #: For each environment: how often it has been seeded anew, and its steps and score since.
        self._seedings, self._steps, self._scores = np.zeros(count, int), np.zeros(count, int), np.zeros(count)
        self._chunks: list[np.ndarray] = []

    def add(self, actions: np.ndarray, scores: np.ndarray) -> None:
        """Actions by time and environment, and what each environment scored with them."""
        if len(self._chunks) > _MOST_CHUNKS:
            self._compact()
        self._chunks.append(actions)
        self._steps += len(actions)
        self._scores += scores

    def reseeded(self, env: int, steps: int, score: float) -> None:
        """The environment got a new seed so many steps ago, and has scored so much since."""
        self._seedings[env] += 1
        self._steps[env], self._scores[env] = steps, score

    def _compact(self) -> np.ndarray:
        actions = np.concatenate(self._chunks)
        self._chunks = [actions[len(actions) - self._steps.max() :]]
        return self._chunks[0]

    def entry(self, env: int) -> dict[str, Any]:
        actions = self._compact()[:, env] if self._chunks else np.zeros(0, np.int32)
        since = actions[len(actions) - self._steps[env] :]
        return {"seeding": int(self._seedings[env]), "actions": since, "score": float(self._scores[env])}

    def load(self, entries: list[dict[str, Any]]) -> None:
        """Go on from an entry for each environment."""
        longest = max((entry["actions"] for entry in entries), key=len)
        actions = np.zeros((len(longest), len(entries), *longest.shape[1:]), longest.dtype)
        for env, entry in enumerate(entries):
            self._seedings[env], self._scores[env] = entry["seeding"], entry["score"]
            self._steps[env] = steps = len(entry["actions"])
            if steps:
                actions[-steps:, env] = entry["actions"]
        self._chunks = [actions] if len(actions) else []
