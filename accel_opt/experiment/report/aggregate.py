"""Compares settings across environments, always over the same ones."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accel_opt.experiment.report import statistics
from accel_opt.experiment.report.joining import Setting, some
from accel_opt.experiment.report_settings import ReportSettings
from accel_opt.experiment.sweep import labels

_THRESHOLDS = 101
#: Pairs grow with the square of the settings.
MOST_PAIRED = 8
# Of the different sets of environments that settings cover, so many of the largest are searched for a common part.
_MOST_COVERS = 200


class Bounds(NamedTuple):
    low: float
    high: float
    #: By the user, and not by the runs.
    given: bool


@dataclasses.dataclass(frozen=True)
class Aggregate:
    #: Of the environments that it is over.
    bounds: dict[str, Bounds]
    #: Of the settings that have a score in all of them. They are normalized, so that higher is better.
    scores: dict[Setting, list[np.ndarray]]
    #: Each with the ends of its interval: first those that the user labelled, and then the best first.
    iqms: dict[Setting, list[float]]

    def runs(self, setting: Setting) -> int:
        return sum(map(len, self.scores[setting]))

    @property
    def coloured(self) -> list[Setting]:
        return [setting for setting in self.iqms if setting.colour]

    @functools.cached_property
    def thresholds(self) -> np.ndarray:
        scores = np.concatenate([[0, 1], *itertools.chain(*(self.scores[setting] for setting in self.coloured))])
        return np.linspace(scores.min(), scores.max(), _THRESHOLDS)

    @functools.cached_property
    def profiles(self) -> dict[Setting, np.ndarray]:
        return {s: statistics.performance_profile(self.scores[s], self.thresholds) for s in self.coloured}

    @functools.cached_property
    def improvements(self) -> dict[tuple[Setting, Setting], list[float]]:
        """For each pair, the probability that the first beats the second, with the ends of its interval."""
        return {
            (one, other): statistics.probability_of_improvement(self.scores[one], self.scores[other]).tolist()
            for one, other in itertools.combinations(list(self.iqms)[:MOST_PAIRED], 2)
        }


def _scored(setting: Setting) -> frozenset[str]:
    return frozenset(env for env, group in setting.groups.items() if group.scores and group.has_env)


def _common_envs(settings: Sequence[Setting]) -> frozenset[str]:
    """The most environments on which two settings can be compared; or else the most that one has."""
    counts = collections.Counter(map(_scored, settings))
    covers = sorted(counts, key=len, reverse=True)[:_MOST_COVERS]
    shared = [cover for cover in covers if counts[cover] > 1]
    shared += [one & other for one, other in itertools.combinations(covers, 2)]
    return max((cover for cover in shared if len(cover) > 1), key=len, default=covers[0])


def _bounds(env: str, settings: Sequence[Setting], options: ReportSettings) -> Bounds:
    if env in options.environments and (given := options.environments[env].bounds):
        return Bounds(*given, given=True)
    scores = [score for setting in settings if env in setting.groups for score in setting.groups[env].scores]
    return Bounds(min(scores), max(scores), given=False)


def _normalized(scores: Sequence[float], bounds: Bounds, goal: str) -> np.ndarray:
    if bounds.low == bounds.high:  # Every run is as good as the best.
        return np.ones(len(scores))
    gain = np.array(scores) - bounds.low if goal == "max" else bounds.high - np.array(scores)
    return gain / (bounds.high - bounds.low)


def aggregate_settings(settings: Sequence[Setting], envs: Sequence[str], options: ReportSettings) -> Aggregate | None:
    """None unless some setting has scores in two environments."""
    common = _common_envs(settings)
    if len(common) < 2:
        return None
    bounds = {env: _bounds(env, settings, options) for env in envs if env in common}
    scores = {
        setting: [_normalized(setting.groups[env].scores, bounds[env], options.goal) for env in bounds]
        for setting in settings
        if common <= _scored(setting)
    }
    iqms = {setting: statistics.aggregate_iqm(own).tolist() for setting, own in scores.items()}
    ordered = sorted(iqms, key=lambda s: (np.inf if s.order is None else s.order, -iqms[s][0], s.label))
    return Aggregate(bounds, scores, {setting: iqms[setting] for setting in ordered})


def aggregate_notes(aggregate: Aggregate | None, settings: Sequence[Setting]) -> Iterator[str]:
    """All that it leaves out or assumes."""
    envs = sorted({env for setting in settings for env, group in setting.groups.items() if group.has_env})
    if not aggregate:
        if sum(any(env in _scored(setting) for setting in settings) for env in envs) > 1:
            yield "There is no aggregate, as no setting has a score in two environments. `labels` can join settings."
        return
    if unused := [env for env in envs if env not in aggregate.bounds]:
        yield f"The aggregate leaves out {some(unused)}, where too few of its settings have a score."
    lacking = {setting: sorted(aggregate.bounds.keys() - _scored(setting)) for setting in settings}
    if left_out := [f"{setting.label} (none in {some(missing)})" for setting, missing in lacking.items() if missing]:
        yield f"The aggregate leaves out {labels.count(len(left_out), 'setting')} for lack of scores: {some(left_out)}."
    if own := [env for env, bounds in aggregate.bounds.items() if not bounds.given]:
        yield (
            f"The aggregate normalizes {some(own)} from the worst finished run (0) to the best (1), so it changes "
            "when runs are added. Give `bounds` under `environments` to fix the scale."
        )
    first = next(iter(aggregate.scores))
    if len({first.groups[env].metric for env in aggregate.bounds}) > 1:
        yield "The aggregate mixes greedy returns with returns from training. Choose one as `score`."
    sizes = {setting: [len(own) for own in scores] for setting, scores in aggregate.scores.items()}
    if single := [setting.label for setting, counts in sizes.items() if min(counts) == 1 < max(counts)]:
        yield f"An environment with one seed adds no spread, so the aggregate's interval is too narrow: {some(single)}."
