"""Pools what the ranks saw between two rows of the log, and where their time went."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from accel_opt.rl.group import Group
from accel_opt.sync import timing
from accel_opt.sync.stores import Staleness

#: By name, a figure's total and the number of terms in it; and the same for each of some rounds.
Sums = Mapping[str, Sequence[float]]
Figures = Mapping[str, tuple[np.ndarray, np.ndarray]]


class Metrics:
    def __init__(self, group: Group) -> None:
        self._group = group
        #: The total and the count of each figure since the last row.
        self.sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])

    def add(self, figures: Figures, rounds: slice) -> None:
        """The totals and counts of these rounds. They are added one by one, so the log is the same for any chunks."""
        for name, (totals, counts) in figures.items():
            for total, count in zip(totals[rounds].tolist(), counts[rounds].tolist(), strict=True):
                if count:
                    entry = self.sums[name]
                    entry[0] += total
                    entry[1] += int(count)

    def add_sums(self, sums: Sums) -> None:
        for name, (total, count) in sums.items():
            self.sums[name][0] += total
            self.sums[name][1] += count

    def take_row(self) -> dict[str, Any]:
        """Means over all that the group added since the last row."""
        return _means(self._group.gather(self._take(), "the log"))

    def take_rows(self, figures: Figures, lasts: Sequence[int]) -> list[dict[str, Any]]:
        """Add all rounds, and take a row after each of ``lasts``. The group meets only once for them."""
        own, start = [], 0
        for last in lasts:
            self.add(figures, slice(start, start := last + 1))
            own.append(self._take())
        self.add(figures, slice(start, None))
        return [_means(members) for members in zip(*self._group.gather(own, "the log"), strict=True)] if own else []

    def _take(self) -> Sums:
        sums = dict(self.sums)
        self.sums.clear()
        return sums


def _means(members: Sequence[Sums]) -> dict[str, Any]:
    """Without an episode, theirs are None."""
    sums: dict[str, float] = collections.defaultdict(float)
    counts: dict[str, int] = collections.defaultdict(int)
    for member in members:
        for name, (total, count) in member.items():
            sums[name] += total
            counts[name] += int(count)
    means = {name: total / counts[name] for name, total in sums.items()}
    return {"episodes": counts["return_mean"], "return_mean": None, "length_mean": None} | means


class Clock:
    """A run's seconds by activity, added to those of its ``earlier`` parts."""

    def __init__(self, earlier: Mapping[str, float] | None = None) -> None:
        self._earlier = np.array([(earlier or {}).get(name, 0.0) for name in timing.spent])
        self._banked = np.zeros(len(timing.spent))
        self._start: np.ndarray | None = None

    def start(self) -> None:
        self._start = _now()

    def stop(self) -> None:
        self._banked, self._start = self.own(), None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        running = self._start is not None
        self.stop()
        try:
            yield
        finally:
            if running:
                self.start()

    def add(self, activity: str, seconds: float) -> None:
        """Time that was spent for this run while its clock stood."""
        self._banked = self._banked + seconds * np.equal(list(timing.spent), activity)

    def own(self) -> np.ndarray:
        """This process's seconds by activity, without the earlier ones."""
        return self._banked if self._start is None else self._banked + (_now() - self._start)

    @property
    def seconds(self) -> float:
        return float((self._earlier + self.own()).sum())

    def mean_of(self, members: np.ndarray) -> dict[str, float]:
        """The run's, given a row from ``own`` for each member."""
        return dict(zip(timing.spent, (self._earlier + members.mean(axis=0)).tolist(), strict=True))

    def mean_over(self, group: Group) -> dict[str, float]:
        return self.mean_of(np.array(group.gather(self.own(), "the times")))


def _now() -> np.ndarray:
    return np.array([*timing.totals().values()])


def staleness_figures(staleness: Staleness) -> dict[str, float]:
    return {"staleness_mean": staleness.mean, "staleness_max": staleness.max, "dropped_pushes": staleness.dropped}
