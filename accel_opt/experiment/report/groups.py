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
from accel_opt.experiment.report.runs import RETURNS, Run
from accel_opt.experiment.report.statistics import estimate
from accel_opt.experiment.report_settings import ReportSettings
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.search_file import FRESH

# What a run records cannot change what it learns.
_INERT = ("checkpoint.", "log.", "eval.")
# With more differences than this, a label has only as many as it takes to tell the groups apart.
_MOST_KEYS_IN_FULL = 3
# These say where a run stands, or have a picture of their own.
_NOT_FIGURES = {"steps", "seconds", "updates", "episodes", "return_mean", "eval_return_mean"}
_TELLING = ("base", "function", "agent.name", "strategy", "ranks", "total_steps", "optimizer.learning_rate")


@dataclasses.dataclass(eq=False)
class Group:
    """The runs of one setting in one environment."""

    #: For a user's function that has no environment, the function.
    env: str
    settings: dict[str, Any]
    runs: list[Run]
    #: The settings that set it apart from the other groups, and their short form.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    label: str = ""
    #: By what it is ranked, if there is anything; and its place among the groups of its environment.
    metric: str | None = None
    place: int | None = None

    def count(self, *states: str) -> int:
        return sum(run.state in states for run in self.runs)

    @property
    def unfinished(self) -> int:
        return len(self.runs) - self.count("done", "failed")

    @property
    def has_env(self) -> bool:
        return self.env != self.runs[0].function

    @functools.cached_property
    def scores(self) -> list[float]:
        scores = (run.value(self.metric) for run in self.runs if self.metric and run.state == "done")
        return [score for score in scores if score is not None]

    @property
    def seeds(self) -> int:
        """The finished runs that count."""
        return len(self.scores) if self.metric else self.count("done")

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

    def curves(self, figures: Sequence[tuple[str, str]]) -> list[Curve | None]:
        """For each figure's name and its x."""
        logs = zip(*(run.columns(figures) for run in self.runs), strict=True)
        return [learning_curve(log, whole=x == "steps") for (_, x), log in zip(figures, logs, strict=True)]

    @functools.cached_property
    def figures(self) -> dict[str, Curve]:
        """A curve against steps for each of the log's other figures."""
        names = dict.fromkeys(name for run in self.runs for name in run.logged if name not in _NOT_FIGURES)
        curves = zip(names, self.curves([(name, "steps") for name in names]), strict=True)
        return {name: curve for name, curve in curves if curve and _tells(name, curve)}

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


def _tells(name: str, curve: Curve) -> bool:
    """A count of skipped updates that stays at 0 is no news, but a rate of success is."""
    return name.startswith("episode/") or bool(np.nan_to_num([curve.centre, curve.low, curve.high]).any())


def rank_runs(runs: Sequence[Run], options: ReportSettings) -> dict[str, list[Group]]:
    """Each environment's groups, the best first. Scores of different environments are never compared."""
    swept = swept_keys(runs)
    by_env: dict[str, list[Group]] = {}
    for group in _gather(runs, swept):
        by_env.setdefault(group.env, []).append(group)
    for groups in by_env.values():
        keys = telling_keys(groups, swept)
        for group in groups:
            group.values = _chosen(group, keys)
            group.label = default_label(group, keys)
        _rank(groups, options)
    return dict(sorted(by_env.items()))


def swept_keys(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.swept))


def _chosen(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    return {key: group.settings[key] for key in keys if key in group.settings}


def values_of(group: Group, keys: Sequence[str]) -> str:
    """The same text for groups that agree in these keys."""
    return json.dumps(_chosen(group, keys), sort_keys=True)


def default_label(group: Group, keys: Sequence[str]) -> str:
    values = _chosen(group, keys)
    return labels.label(values) or group.runs[0].function or labels.show(group.settings.get("agent.name", "runs"))


def differing_keys(groups: Sequence[Group], first: Sequence[str] = ()) -> list[str]:
    """Those whose values are not the same in all the groups."""
    keys = dict.fromkeys([*first, *_TELLING, *(key for group in groups for key in group.settings)])
    values = {key: [group.settings.get(key, ...) for group in groups] for key in keys}
    return [key for key, seen in values.items() if len(set(map(repr, seen))) > 1]


def telling_keys(groups: Sequence[Group], swept: Sequence[str], without: Sequence[str] = ()) -> list[str]:
    """Enough keys to tell apart the groups of each environment."""

    def kinds(keys: Sequence[str]) -> int:
        return len({(group.env, values_of(group, keys)) for group in groups})

    envs = kinds([])
    differing = [key for key in differing_keys(groups, swept) if key not in without and kinds([key]) > envs]
    keys = [key for key in differing if key in swept or (not swept and len(differing) <= _MOST_KEYS_IN_FULL)]
    told = kinds(keys)
    for key in differing:
        if told < len(groups) and (more := kinds([*keys, key])) > told:
            keys, told = [*keys, key], more
    return keys


def _settings(run: Run, swept: Sequence[str]) -> dict[str, Any]:
    settings = by_dotted_key(run.config)
    if run.function:  # Its keys are the user's own, so none is known to be inert.
        sections = {key: value for key in swept if isinstance(value := labels.look_up(run.config, key), dict)}
        return {"function": run.function} | settings | sections
    settings = {key: value for key, value in settings.items() if key != "seed" and not key.startswith(_INERT)}
    return settings | {key: labels.look_up(run.config, key) for key in swept if key not in ("base", "ranks")}


def _gather(runs: Sequence[Run], swept: Sequence[str]) -> list[Group]:
    groups: dict[tuple[str, int | None], Group] = {}
    known_ranks: dict[str, int | None] = {}
    # A run that has not ended does not yet say how many ranks it has. It joins the first group that it may belong to.
    for run in sorted(runs, key=lambda run: run.ranks is None):
        # A search's runs on fresh seeds stay apart from those by which it chose them.
        settings = _settings(run, swept) | {FRESH: run.swept.get(FRESH)}
        if not settings[FRESH]:
            del settings[FRESH]
        content = json.dumps(settings, sort_keys=True)
        known_ranks.setdefault(content, run.ranks)
        ranks = run.ranks or known_ranks[content]
        env = labels.show(settings.pop("env.id", run.function or "unknown environment"))
        settings.setdefault("ranks", ranks)
        group = groups.setdefault((content, ranks), Group(env, settings, []))
        group.runs.append(run)
        if "base" in run.swept:
            group.settings["base"] = run.swept["base"]
    return list(groups.values())


def _default_metric(groups: Sequence[Group]) -> str | None:
    """The greedy return, unless more runs have a return from training. A user's function may have neither."""
    runs = [run for group in groups for run in group.runs]
    if all(run.function and run.eval_return is None and run.train_return is None for run in runs):
        return None
    return max(RETURNS, key=lambda name: sum(run.value(name) is not None for run in runs if run.state == "done"))


def _rank(groups: list[Group], options: ReportSettings) -> None:
    metric, sign = options.score or _default_metric(groups), -1 if options.goal == "max" else 1
    for group in groups:
        group.metric = metric
    groups.sort(key=lambda group: (sign * group.score[0] if group.scores else np.inf, group.label))
    for index, group in enumerate(groups):
        if group.scores:
            tied = index > 0 and group.score[0] == groups[index - 1].score[0]
            group.place = groups[index - 1].place if tied else index + 1
