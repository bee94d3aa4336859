"""Pictures with a row for each setting or rank: estimates with their intervals, and shares of time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.aggregate import Aggregate
from accel_opt.experiment.report.groups import Group
from accel_opt.experiment.report.runs import Run
from accel_opt.experiment.report.sheet import FONT, GREY, Sheet
from accel_opt.experiment.report.study import Study
from accel_opt.experiment.sweep import labels

# Of one panel; and of a picture, after which it begins no further panel.
_MOST_ROWS, _MOST_ROWS_IN_ALL = 20, 100
# The title and the axis of a panel take about as much room as so many rows.
_ROWS_AROUND = 3
_ACTIVITY_COLOURS = "#7fcdb4", "#9ccfee", "#f2c464", "#b9b3e6", "#e3b1cd", "#ea9566", "#d4d4d4"


def _panels(study: Study, sheet: Sheet, has: Callable[[Group], object], file: str) -> Iterator[list[Group]]:
    """For as many environments as there is room for, the groups that have something to show."""
    having = [groups for env in study.rankings if (groups := list(filter(has, study.ordered(env))))]
    rows = 0
    for index, groups in enumerate(having):
        if rows >= _MOST_ROWS_IN_ALL:
            sheet.line(f"{index} of {len(having):,} environments. {file} has all.")
            return
        rows += min(len(groups), _MOST_ROWS) + _ROWS_AROUND
        yield groups


def _titled(study: Study, sheet: Sheet, groups: Sequence[Group]) -> Sequence[Group]:
    """Writes their panel's title, and returns those that fit in it."""
    part = f": the first {_MOST_ROWS} of {len(groups):,} settings" if len(groups) > _MOST_ROWS else ""
    sheet.line(study.env_label(groups[0].env) + part, bold=True)
    return groups[:_MOST_ROWS]


def _caption(group: Group) -> str:
    return f"{group.place}. {group.label}" if group.place else group.label


def _draw_intervals(sheet: Sheet, estimates: Sequence[Sequence[float]], colours: Sequence[str | None]) -> Axes:
    axes = sheet.axes()
    for row, ((centre, low, high), colour) in enumerate(zip(estimates, colours, strict=True)):
        axes.plot([low, high], [row, row], color=colour or GREY, linewidth=8, alpha=0.35, solid_capstyle="butt")
        axes.plot([centre], [row], "|", color=colour or GREY, markersize=12, markeredgewidth=2.5)
    return axes


def ranking(study: Study, sheet: Sheet) -> None:
    scored = {group.env for group in study.groups if group.scores}
    for ranked in _panels(study, sheet, lambda group: group.env in scored, "ranking.csv"):
        groups = _titled(study, sheet, ranked)
        axes = _draw_intervals(sheet, [g.score for g in groups], [study.setting_of[g].colour for g in groups])
        rows = np.repeat(range(len(groups)), [len(group.scores) for group in groups])
        scores = [score for group in groups for score in group.scores]
        axes.plot(scores, rows, "o", color="#333333", markersize=2.5, markeredgewidth=0, alpha=0.7, zorder=1.9)
        remarks = [
            labels.count(group.seeds, "seed") + (f", {failures} failed" if (failures := group.count("failed")) else "")
            for group in groups
        ]
        x_label = f"{study.score_label(groups[0].env)} (IQM, 95% interval, each seed)"
        sheet.rows(axes, list(map(_caption, groups)), remarks, x_label)


def aggregate_iqms(aggregate: Aggregate, sheet: Sheet) -> None:
    settings = list(aggregate.iqms)[:_MOST_ROWS]
    axes = _draw_intervals(sheet, [aggregate.iqms[s] for s in settings], [s.colour for s in settings])
    x_label = f"normalized score in {len(aggregate.bounds):,} environments (IQM, 95% interval)"
    sheet.rows(axes, [setting.label for setting in settings], [""] * len(settings), x_label)
    if len(settings) < len(aggregate.iqms):
        sheet.line(f"{len(settings)} of {len(aggregate.iqms):,} settings. aggregate.csv has all.")


def improvement(aggregate: Aggregate, sheet: Sheet) -> None:
    pairs = aggregate.improvements
    axes = _draw_intervals(sheet, list(pairs.values()), [one.colour for one, _ in pairs])
    axes.axvline(0.5, color="#555555", linewidth=0.6, linestyle="--")
    axes.set_xlim(-0.02, 1.02)
    x_label = "probability that the left beats the right (95% interval)"
    sheet.rows(axes, [one.label for one, _ in pairs], [other.label for _, other in pairs], x_label)


def time(study: Study, sheet: Sheet) -> None:
    for timed in _panels(study, sheet, lambda group: group.time, "time.csv"):
        groups = _titled(study, sheet, timed)
        seconds = np.array([list(group.time.values()) for group in groups])
        _draw_shares(sheet, seconds, list(map(_caption, groups)), "share of a run's time, mean over ranks and seeds")
    _activities(sheet)


def _waiting(run: Run) -> np.ndarray:
    return run.rank_times.seconds[:, ACTIVITIES.index("waiting")]


def ranks(study: Study, sheet: Sheet) -> None:
    for groups in _panels(study, sheet, lambda group: group.runs_on_ranks, "ranks.csv"):
        runs = [run for group in groups for run in group.runs_on_ranks]
        run = max(runs, key=lambda run: np.ptp(_waiting(run)) / run.rank_times.seconds.sum(axis=1).max())
        seconds, shown = run.rank_times.seconds, np.sort(_waiting(run).argsort()[:_MOST_ROWS])
        sheet.line(f"{study.env_label(groups[0].env)}: {labels.printable(run.name)}", bold=True)
        some = f": the {len(shown)} of {len(seconds):,} that waited least" if len(shown) < len(seconds) else ""
        x_label = f"share of each rank's time, in the run whose ranks waited most unevenly{some}"
        _draw_shares(sheet, seconds[shown], [f"rank {rank}" for rank in shown], x_label)
    _activities(sheet)


def _draw_shares(sheet: Sheet, seconds: np.ndarray, captions: Sequence[str], x_label: str) -> None:
    """A bar for each row of ``seconds``, divided by activity."""
    axes, totals, boxes = sheet.axes(), seconds.sum(axis=1), []
    for row, shares in enumerate(seconds / np.maximum(totals, 1e-9)[:, None]):
        for share, end in zip(shares, shares.cumsum(), strict=True):
            boxes.append([(end - share, row - 0.4), (end, row - 0.4), (end, row + 0.4), (end - share, row + 0.4)])
            if share >= 0.08:
                axes.text(end - share / 2, row, f"{share:.0%}", ha="center", va="center", fontsize=FONT - 1)
    axes.add_collection(PolyCollection(boxes, facecolors=_ACTIVITY_COLOURS, linewidths=0))
    axes.set_xlim(0, 1)
    sheet.rows(axes, captions, [f"{total:,.1f} s" for total in totals], x_label, {0: "0%", 0.5: "50%", 1: "100%"})


def _activities(sheet: Sheet) -> None:
    sheet.legend([(Patch(color=colour), name) for name, colour in zip(ACTIVITIES, _ACTIVITY_COLOURS, strict=True)])
