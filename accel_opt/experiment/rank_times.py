"""Where each rank's time goes: a run's time.jsonl, and the rank that keeps the others waiting."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_opt.sync import timing

ACTIVITIES = tuple(timing.spent)
_FILE = "time.jsonl"
_WAITING = ACTIVITIES.index("waiting")
# A rank is slow if the others wait for this much more of their time than it does, and that comes to so many seconds.
_SLOW_SHARE, _SLOW_SECONDS = 0.25, 2.0
# A run that is going is judged over stretches of so many seconds, so that a rank which turns slow late is named too.
_STRETCH = 10.0
_PLACES = {
    "environment": "in its environments",
    "inference": "acting",
    "gradient": "updating",
    "compiled": "in compiled rounds",
    "communication": "sending and summing",
    "other": "between rounds, as in logging and saving",
}

logger = logging.getLogger("accel_opt")


@dataclasses.dataclass(frozen=True)
class SlowRank:
    """Each share is of a rank's whole time. Those of the others are medians."""

    rank: int
    others_waiting: float
    #: Where it most exceeds the others.
    activity: str
    share: float
    others_share: float

    def __str__(self) -> str:
        return (
            f"Rank {self.rank} keeps the others waiting for {self.others_waiting:.0%} of their time. It spends "
            f"{self.share:.0%} of its own {_PLACES[self.activity]}, and they {self.others_share:.0%}."
        )


def find_slow_rank(seconds: np.ndarray) -> SlowRank | None:
    """``seconds`` is by rank and activity. Ranks that take turns at being late all wait alike, and none is named."""
    totals = seconds.sum(axis=1)
    if len(seconds) < 2 or totals.min() <= 0:
        return None
    shares = seconds / totals[:, None]
    rank = int(shares[:, _WAITING].argmin())
    own, others = shares[rank], np.median(np.delete(shares, rank, axis=0), axis=0)
    lost = others[_WAITING] - own[_WAITING]
    if lost < _SLOW_SHARE or lost * totals[rank] < _SLOW_SECONDS:
        return None
    most = int((own - others).argmax())
    return SlowRank(rank, float(others[_WAITING]), ACTIVITIES[most], float(own[most]), float(others[most]))


class _Line(NamedTuple):
    steps: int
    #: Whether it has a command's first rounds, in which the ranks compile.
    first: bool
    #: Since the line before, by rank and activity.
    seconds: np.ndarray

    def encoded(self) -> bytes:
        columns = dict(zip(ACTIVITIES, self.seconds.T.round(4).tolist(), strict=True))
        return json.dumps({"steps": self.steps, "first": self.first} | columns).encode() + b"\n"


def _lines(file: Path) -> Iterator[tuple[_Line, int]]:
    """Those that are whole, each with the offset of its end."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        for text in stream:
            try:
                row = json.loads(text)
                line = _Line(int(row["steps"]), bool(row["first"]), np.array([row[a] for a in ACTIVITIES], float).T)
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                continue
            if text.endswith(b"\n") and line.seconds.ndim == 2 and (abs(line.seconds) < 1e12).all():
                yield line, stream.tell()


class RankTimes:
    """The sum of a run's lines, since its number of ranks last changed."""

    def __init__(self, lines: Iterable[_Line] = ()) -> None:
        #: By rank and activity; and the same without any first line, as ranks differ in how long they compile.
        self.seconds = self._settled = np.zeros((0, len(ACTIVITIES)))
        for line in lines:
            self.add(line)

    def add(self, line: _Line) -> None:
        if len(line.seconds) != len(self.seconds):
            self.seconds = self._settled = np.zeros_like(line.seconds)
        self.seconds = self.seconds + line.seconds
        if not line.first:
            self._settled = self._settled + line.seconds

    @property
    def slow_rank(self) -> SlowRank | None:
        return find_slow_rank(self._settled)


def read_rank_times(folder: Path) -> RankTimes:
    """It has no ranks if the run has no such file."""
    return RankTimes(line for line, _ in _lines(folder / _FILE))


class TimeLog:
    """Rank 0's. Making one drops the lines after ``steps``, as the run will do that work again.

    Times change no result, so a line that cannot be written is lost, and the run goes on.
    """

    def __init__(self, folder: Path, steps: int, ranks: int) -> None:
        self._file, self.times, self._end = folder / _FILE, RankTimes(), 0
        for line, end in _lines(self._file):
            if line.steps <= steps:
                self.times.add(line)
                self._end = end
        self._append(b"")
        self._told, self._stretch, self._named = np.zeros((ranks, len(ACTIVITIES))), RankTimes(), set[int]()

    def add(self, steps: int, seconds: np.ndarray) -> None:
        """``seconds`` has what each rank has spent since this command began to train, by activity."""
        line, self._told = _Line(steps, not self._told.any(), seconds - self._told), seconds
        if not line.seconds.any():
            return
        self._append(line.encoded())
        self.times.add(line)
        if not line.first:
            self._stretch.add(line)
        if self._stretch.seconds[:1].sum() >= _STRETCH:
            self.name(self._stretch.slow_rank)
            self._stretch = RankTimes()

    def name(self, slow: SlowRank | None) -> None:
        """Each rank once."""
        if slow and slow.rank not in self._named:
            self._named.add(slow.rank)
            advice = "Check that its node, cores and environments are like theirs, or use strategy=async."
            logger.warning("%s %s %s has every rank's time.", slow, advice, self._file)

    def _append(self, data: bytes) -> None:
        """After the last whole line, whatever a kill or a full disk has left there."""
        with contextlib.suppress(OSError):
            with self._file.open("ab") as file:
                os.ftruncate(file.fileno(), self._end)
                file.write(data)
            self._end += len(data)
