"""Pools what the ranks saw between two rows of the log."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from accel_opt.optim.statistics import Statistics
from accel_opt.rl.sampler import Episode
from accel_opt.rl.team import Team
from sync.stores import Staleness


class Metrics:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])

    def add(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            entry = self._sums[name]
            entry[0] += float(value)
            entry[1] += 1

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self.add({"return_mean": episode.score, "length_mean": episode.length})

    def take_row(self) -> dict[str, Any]:
        """Means over all that the team added since the last row. Without an episode, theirs are None."""
        sums: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, int] = collections.defaultdict(int)
        for member in self._team.gather(self._sums, "the log"):
            for name, (total, count) in member.items():
                sums[name] += total
                counts[name] += count
        self._sums.clear()
        means = {name: total / counts[name] for name, total in sums.items()}
        return {"episodes": counts["return_mean"], "return_mean": None, "length_mean": None} | means


def norms_by_name(statistics: Statistics) -> dict[str, float]:
    """The norms of an optimizer's latest steps, averaged, under the names that the log gives them."""
    norms = {"grad_norm": statistics.grad_norm, "step_norm": statistics.step_norm}
    for kind, by_key in (("grad_norm", statistics.grad_norms), ("step_norm", statistics.step_norms)):
        norms |= {f"{kind}/{key.partition(':')[2]}": value for key, value in by_key.items()}
    return {name: value.mean() for name, value in norms.items()}


def staleness_figures(staleness: Staleness) -> dict[str, float]:
    return {"staleness_mean": staleness.mean, "staleness_max": staleness.max, "dropped_pushes": staleness.dropped}
