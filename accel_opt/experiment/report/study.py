"""All that a report shows, worked out and checked against the user's settings before any file is written."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_opt import _checks
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.report.aggregate import aggregate_notes, aggregate_settings
from accel_opt.experiment.report.curves import Curve
from accel_opt.experiment.report.groups import Group, rank_runs
from accel_opt.experiment.report.joining import Setting, join_groups, joining_notes, some
from accel_opt.experiment.report.runs import RETURNS, Run, find_runs
from accel_opt.experiment.report_settings import FigureSettings, LabelSettings, ReportSettings
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.search_file import BASELINE, BEST, FRESH, SearchFile

# The first seven are Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000", "#8c6d31"),
    *("#6a3d9a", "#a6d400", "#e7007e", "#00d0c0", "#8b0000", "#1b5e20", "#ffa8a0", "#1a1a80"),
)
# Where the colours do not suffice for all settings, only so many get one.
_COLOURED_AMONG_MANY = 8
_MOST_WITH_FIGURES, _MOST_NOTES_OF_A_KIND = 8, 5
_NAMES = RETURNS | {"return_mean": "training return", "eval_return_mean": "greedy return"}


class Estimate(NamedTuple):
    iqm: float
    low: float
    high: float
    seeds: int


@dataclasses.dataclass(frozen=True)
class OwnFigure:
    """A logged figure that gets files of its own."""

    name: str
    x: str
    scale: str
    #: The name of those files, without their ending.
    stem: str
    curves: dict[Group, Curve | None]


class Study:
    def __init__(self, folder: Path, options: ReportSettings) -> None:
        self.title, self.options = folder.resolve().name, options
        self.runs, unreadable = find_runs(folder, options.score)
        search = SearchFile.read(folder)
        #: If the folder is that of one, which has finished a setting.
        self.search = search if search and search.having("done") else None
        rankings = rank_runs(self.runs, options)
        _check_names(self.runs, list(rankings), options)
        #: Each environment's groups, the best first. The environments are in the user's order.
        self.rankings = {env: rankings[env] for env in [*options.environments, *rankings]}
        self.groups = [group for ranked in self.rankings.values() for group in ranked]
        settings = join_groups(self.groups, options.labels or _search_labels(self.groups))
        self.aggregate = aggregate_settings(settings, list(self.rankings), options)
        #: In the user's order, and after those the best first.
        self.settings = self._order_and_colour(settings)
        self.setting_of = {group: setting for setting in self.settings for group in setting.groups.values()}
        self.figures = _own_figures(self.groups, options)
        #: What a reader should know before trusting the figures.
        self.notes = [
            *_first(unreadable, "cannot be read."),
            *self._unranked(),
            *joining_notes(self.settings),
            *aggregate_notes(self.aggregate, self.settings),
            *_first(list(_repeated_seeds(self.groups)), "repeat a seed. runs.csv has each run's.", "settings"),
            *_first(list(self._unscored()), "have finished runs without a score. runs.csv has each run's.", "settings"),
            *_first(_slow_ranks(self.runs), "have a slow rank. ranks.csv marks each."),
        ]

    def ordered(self, env: str) -> list[Group]:
        """An environment's groups in the user's order, and after those the best first."""
        return sorted(self.rankings[env], key=lambda group: _order(self.setting_of[group]))

    def with_figures(self, env: str) -> list[Group]:
        """Those of its groups whose other figures are shown."""
        return self.ordered(env)[:_MOST_WITH_FIGURES]

    def env_label(self, env: str) -> str:
        chosen = self.options.environments.get(env)
        return labels.printable(chosen.label if chosen and chosen.label else env)

    def figure_label(self, name: str) -> str:
        return labels.printable(self.options.figure_labels.get(name) or _NAMES.get(name, name))

    def score_label(self, env: str) -> str:
        """Empty if its groups are not ranked."""
        metric = self.rankings[env][0].metric
        if not metric:
            return ""
        return self.figure_label(metric) + (", lowest first" if self.options.goal == "min" else "")

    def heading(self, env: str) -> str:
        score = self.score_label(env)
        return f"{self.env_label(env)}, " + (f"by {score}" if score else "unranked")

    @functools.cached_property
    def table(self) -> tuple[list[str], dict[Setting, list[Estimate | None]]]:
        """The titles of the environments and of the aggregate, and each setting's score under each."""
        titles, rows = [self.env_label(env) for env in self.rankings], dict[Setting, list[Estimate | None]]()
        for setting in self.settings:
            groups = [setting.groups.get(env) for env in self.rankings]
            rows[setting] = [Estimate._make([*g.score, g.seeds]) if g and g.scores else None for g in groups]
        if aggregate := self.aggregate:
            titles.append("Aggregate")
            for setting, row in rows.items():
                iqm = aggregate.iqms.get(setting)
                row.append(Estimate._make([*iqm, aggregate.runs(setting)]) if iqm else None)
        return titles, rows

    def _order_and_colour(self, settings: list[Setting]) -> list[Setting]:
        within = {group: index for ranked in self.rankings.values() for index, group in enumerate(ranked)}
        across = {setting: index for index, setting in enumerate(self.aggregate.iqms if self.aggregate else [])}
        best = {setting: min(within[group] for group in setting.groups.values()) for setting in settings}
        settings = sorted(settings, key=lambda s: (_order(s), across.get(s, np.inf), best[s]))
        coloured = settings
        if len(settings) > len(_COLOURS):  # The winners of single environments share them with the best overall.
            count = max(_COLOURED_AMONG_MANY, sum(setting.order is not None for setting in settings))
            coloured = sorted(settings, key=lambda s: (_order(s), min(across.get(s, np.inf), best[s])))[:count]
        # Not by rank, so that a setting also keeps its colour when more seeds or another score change the ranking.
        for setting, colour in zip(sorted(coloured, key=lambda s: (_order(s), s.label)), _COLOURS, strict=False):
            setting.colour = colour
        return settings

    def _unranked(self) -> Iterator[str]:
        if runs := [run for group in self.groups if not group.metric for run in group.runs]:
            envs = [self.env_label(env) for env, groups in self.rankings.items() if not groups[0].metric]
            names = dict.fromkeys(name for run in runs for name in (*run.logged, *run.summarized))
            own = [name for name in names if name not in ("steps", "seconds", "ranks", "steps_per_second")]
            yield (
                f"The settings of {some(envs)} are not ranked, as no run has a return. Choose a figure with "
                "`--score NAME --goal min|max`, or with `score` and `goal` in the report's settings."
                + (f" The runs have {some(own)}." if own else "")
            )

    def _unscored(self) -> Iterator[str]:
        for group in self.groups:
            if group.metric and (unscored := group.count("done") - len(group.scores)):
                name = self.figure_label(group.metric)
                yield f"{group.env}, {group.label}: {unscored} of the finished runs had no {name} to rank."


def _search_labels(groups: Sequence[Group]) -> list[LabelSettings]:
    """They put a search's result first. Of several searches, none is first."""
    counts = collections.Counter(labels.show(group.settings.get(FRESH)) for group in groups)
    names = {BEST: "best, on fresh seeds", BASELINE: "base, on fresh seeds"}
    return [LabelSettings(where={FRESH: role}, label=name) for role, name in names.items() if counts[role] == 1]


def _order(setting: Setting) -> float:
    return np.inf if setting.order is None else setting.order


def _check_names(runs: Sequence[Run], envs: Sequence[str], options: ReportSettings) -> None:
    logged = {name for run in runs for name in run.logged}
    scores = logged | RETURNS.keys() | {name for run in runs for name in run.summarized}
    for key, kind, names, known in [
        ("figures", "figure", [figure.name for figure in options.figures], logged),
        ("score", "figure", [options.score] if options.score else [], scores),
        ("figure_labels", "figure", list(options.figure_labels), scores),
        ("environments", "environment", list(options.environments), set(envs)),
    ]:
        for name in names:
            if name not in known:
                message = _checks.unknown(kind, name, map(labels.printable, known))
                raise ConfigError(f"The report's `{key}` names what no run has. {message}")
    named: dict[str, str] = {}
    for env in envs:
        label = (options.environments[env].label if env in options.environments else None) or env
        if (other := named.setdefault(label, env)) != env:
            raise ConfigError(f"The label {label!r} is ambiguous: both {other} and {env} have it. Change one.")


def _default_figures(groups: Sequence[Group], options: ReportSettings) -> list[FigureSettings]:
    """Whoever asks for a paper's formats or for seconds, and names no figure, gets the main curve."""
    if not options.formats and options.x == "steps":
        return []
    logged = dict.fromkeys(name for group in groups for run in group.runs for name in run.logged)
    names = [name for name in (options.score, "return_mean", "eval_return_mean", *logged) if name in logged]
    return [FigureSettings(name=name) for name in names if name and name not in ("steps", "seconds")][:1]


def _own_figures(groups: Sequence[Group], options: ReportSettings) -> list[OwnFigure]:
    chosen = options.figures or _default_figures(groups, options)
    wanted = list(dict.fromkeys((figure.name, figure.x or options.x, figure.scale) for figure in chosen))
    curves = {group: group.curves([(name, x) for name, x, _ in wanted]) for group in groups} if wanted else {}
    figures, stems = [], collections.Counter[str]()
    for index, (name, x, scale) in enumerate(wanted):
        own = {group: curves[group][index] for group in groups}
        if not any(own.values()):
            raise ConfigError(f"The report cannot draw {name!r} against {x}: no row of a log has a number for both.")
        if scale == "log" and not any((curve.centre > 0).any() for curve in own.values() if curve):
            raise ConfigError(f"The report cannot draw {name!r} on a log scale: it is never above 0.")
        # Safe in any file system, also one that ignores case, and in LaTeX's \includegraphics.
        stem = f"figure-{re.sub('[^a-z0-9_]+', '_', name.lower())[:80]}-{x}"
        stems[stem] += 1
        figures.append(OwnFigure(name, x, scale, stem if stems[stem] == 1 else f"{stem}-{stems[stem]}", own))
    return figures


def _first(notes: list[str], what: str, noun: str = "runs") -> list[str]:
    if len(notes) <= _MOST_NOTES_OF_A_KIND:
        return notes
    return [*notes[:_MOST_NOTES_OF_A_KIND], f"{len(notes):,} {noun} in all {what}"]


def _slow_ranks(runs: Sequence[Run]) -> list[str]:
    return [f"{run.name}: {slow}" for run in runs if (slow := run.rank_times.slow_rank)]


def _repeated_seeds(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        seeds = collections.Counter(labels.show(run.seed) for run in group.runs if run.state == "done")
        if repeated := [seed for seed, count in seeds.items() if count > 1]:
            yield (
                f"{group.env}, {group.label}: several runs have the seed {repeated[0]}. "
                "Each counts as a seed, so the interval may be too narrow."
            )
