"""Numbers that workers pool beside the central rows, such as figures for a log and a normalizer's moments."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np


class Sections(NamedTuple):
    """Views of a ledger's vector, by how an entry joins what is there."""

    #: Added up, until somebody takes them.
    recent: np.ndarray
    #: Added up for good.
    totals: np.ndarray
    #: The largest stays.
    peaks: np.ndarray
    #: Each has three rows: the count, the mean and the variance of all samples.
    moments: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The lengths of the sections of a float64 vector. An entry has the same form, and one of zeros changes nothing."""

    recent: int = 0
    totals: int = 0
    peaks: int = 0
    moments: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return self.recent + self.totals + self.peaks + 3 * sum(self.moments)

    def sections(self, vector: np.ndarray) -> Sections:
        ends = itertools.accumulate([0, self.recent, self.totals, self.peaks, *(3 * width for width in self.moments)])
        recent, totals, peaks, *moments = (vector[start:stop] for start, stop in itertools.pairwise(ends))
        return Sections(recent, totals, peaks, [each.reshape(3, -1) for each in moments])

    def merged(self, vector: np.ndarray, entry: np.ndarray) -> np.ndarray:
        old, new = self.sections(vector), self.sections(entry)
        moments = [_pooled(*pair).ravel() for pair in zip(old.moments, new.moments, strict=True)]
        sums = old.recent + new.recent, old.totals + new.totals
        return np.concatenate([*sums, np.maximum(old.peaks, new.peaks), *moments])


def added_sample(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The moments of the samples that turned ``before`` into ``after``."""
    count = after[0] - before[0]
    if not count.any():
        return np.zeros_like(after)
    share = count / after[0]
    shift = (after[1] - before[1]) / share
    variance = (after[2] - (1 - share) * before[2]) / share - (1 - share) * shift**2
    return np.array([count, before[1] + shift, variance])


def _pooled(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    count = old[0] + new[0]
    share, shift = new[0] / np.maximum(count, 1), new[1] - old[1]
    variance = old[2] + share * (new[2] - old[2] + (1 - share) * shift**2)
    return np.array([count, old[1] + share * shift, np.maximum(variance, 0)])
