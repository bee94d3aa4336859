"""Gathers runs that differ only in their seed, names each group by what sets it apart, and ranks them."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.experiment.config import by_dotted_key
from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.curves import Curve, learning_curve
from accel_opt.experiment.report.runs import Run
from accel_opt.experiment.report.statistics import estimate
from accel_opt.experiment.sweep import labels

# What a run records cannot change what it learns.
_INERT = ("checkpoint.", "log.", "eval.")
# With more differences than this, a label has only as many as it takes to tell the groups apart.
_MOST_KEYS_IN_FULL = 3
_TELLING = ("base", "agent.name", "strategy", "ranks", "total_steps", "optimizer.learning_rate")
#: Of each environment, only so many of the best groups have their other figures shown.
MOST_WITH_FIGURES = 8
METRICS = {"eval_return": "greedy return", "train_return": "return in the last tenth of training"}


@dataclasses.dataclass
class Group:
    env: str
    settings: dict[str, Any]
    runs: list[Run]
    #: The settings that set it apart from the other groups, and their short form.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    label: str = ""
    #: The attribute of a run by which it is ranked, and its place among the groups of its environment.
    metric: str = "eval_return"
    place: int | None = None

    def count(self, *states: str) -> int:
        return sum(run.state in states for run in self.runs)

    @property
    def unfinished(self) -> int:
        return len(self.runs) - self.count("done", "failed")

    @property
    def scores(self) -> list[float]:
        scores = (getattr(run, self.metric) for run in self.runs if run.state == "done")
        return [score for score in scores if score is not None]

    @functools.cached_property
    def score(self) -> list[float]:
        """The interquartile mean and the ends of its interval. Each may be NaN."""
        return estimate(np.array(self.scores).reshape(-1, 1))[:, 0].tolist()

    @functools.cached_property
    def curve(self) -> Curve | None:
        return learning_curve([run.returns for run in self.runs])

    @functools.cached_property
    def evaluation(self) -> Curve | None:
        return learning_curve([run.evaluations for run in self.runs])

    @functools.cached_property
    def figures(self) -> dict[str, Curve]:
        """A curve for each of the log's other figures."""
        logs = [run.figures() for run in self.runs]
        names = dict.fromkeys(name for log in logs for name, columns in log.items() if _tells(name, columns))
        curves = {name: learning_curve([log[name] for log in logs if name in log]) for name in names}
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def time(self) -> dict[str, float]:
        """Mean seconds by activity, over the finished runs that recorded them."""
        times = [run.time for run in self.runs if run.state == "done" and sum(run.time.values()) > 0]
        return {name: float(np.mean([time[name] for time in times])) for name in ACTIVITIES} if times else {}

    @property
    def runs_on_ranks(self) -> list[Run]:
        """Those that have the times of several ranks."""
        return [run for run in self.runs if len(run.rank_times.seconds) > 1 and run.rank_times.seconds.sum() > 0]

    @property
    def steps_per_second(self) -> float | None:
        rates = [run.steps_per_second for run in self.runs if run.state == "done" and run.steps_per_second]
        return float(np.mean(rates)) if rates else None


def _tells(name: str, columns: np.ndarray) -> bool:
    """A count of skipped updates that stays at 0 is no news, but a rate of success is."""
    return name.startswith("episode/") or bool(columns[:, 1].any())


def rank_runs(runs: Sequence[Run]) -> dict[str, list[Group]]:
    """Each environment's groups, the best first. Returns of different environments are never compared."""
    swept = list(dict.fromkeys(key for run in runs for key in run.swept))
    by_env: dict[str, list[Group]] = {}
    for group in _gather(runs, swept):
        by_env.setdefault(group.env, []).append(group)
    for groups in by_env.values():
        _name(groups, swept)
        _rank(groups)
    return dict(sorted(by_env.items()))


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _gather(runs: Sequence[Run], swept: Sequence[str]) -> list[Group]:
    groups: dict[tuple[str, int | None], Group] = {}
    known_ranks: dict[str, int | None] = {}
    # A run that has not ended does not yet say how many ranks it has. It joins the first group that it may belong to.
    for run in sorted(runs, key=lambda run: run.ranks is None):
        settings = {key: value for key, value in by_dotted_key(run.config).items() if not key.startswith(_INERT)}
        settings |= {key: labels.look_up(run.config, key) for key in swept if key not in ("base", "ranks")}
        settings.pop("seed", None)
        content = _text(settings)
        known_ranks.setdefault(content, run.ranks)
        ranks = run.ranks or known_ranks[content]
        env = labels.show(settings.pop("env.id", "unknown environment"))
        group = groups.setdefault((content, ranks), Group(env, settings | {"ranks": ranks}, []))
        group.runs.append(run)
        if "base" in run.swept:
            group.settings["base"] = run.swept["base"]
    return list(groups.values())


def _name(groups: Sequence[Group], swept: Sequence[str]) -> None:
    def kinds(keys: Sequence[str]) -> int:
        return len({_text([group.settings.get(key) for key in keys]) for group in groups})

    candidates = dict.fromkeys([*swept, *_TELLING, *(key for group in groups for key in group.settings)])
    differing = [key for key in candidates if kinds([key]) > 1]
    keys = [key for key in differing if key in swept or (not swept and len(differing) <= _MOST_KEYS_IN_FULL)]
    for key in differing:
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    for group in groups:
        group.values = {key: group.settings[key] for key in keys if key in group.settings}
        group.label = labels.label(group.values) or labels.show(group.settings.get("agent.name", "runs"))


def _rank(groups: list[Group]) -> None:
    """All by one metric: the greedy return, unless more runs have a return from training."""
    done = [run for group in groups for run in group.runs if run.state == "done"]
    metric = max(METRICS, key=lambda name: sum(getattr(run, name) is not None for run in done))
    for group in groups:
        group.metric = metric
    groups.sort(key=lambda group: (-group.score[0] if group.scores else np.inf, group.label))
    for index, group in enumerate(groups):
        if group.scores:
            tied = index > 0 and group.score[0] == groups[index - 1].score[0]
            group.place = groups[index - 1].place if tied else index + 1
