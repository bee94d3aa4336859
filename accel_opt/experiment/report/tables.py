"""A report's figures as CSV."""

import csv
import functools
import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.aggregate import Aggregate
from accel_opt.experiment.report.curves import Curve
from accel_opt.experiment.report.groups import Group
from accel_opt.experiment.report.study import OwnFigure, Study
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.search_file import SearchFile

_ESTIMATE = "iqm", "low", "high", "seeds"


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else value
    if value is None or type(value) is int:
        return value
    return _text(value if isinstance(value, str) else labels.show(value))


@functools.lru_cache(maxsize=64)  # A label stands in every row of its curves.
def _text(text: str) -> str:
    # A spreadsheet would run text that starts like a formula, even within quotes.
    text = labels.printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in itertools.chain([header], rows))
    return text.getvalue().encode()


def all_tables(study: Study) -> dict[str, bytes]:
    """By file name."""
    groups = study.groups
    tables = {
        "ranking": _ranking(groups),
        "table": _table(study),
        "curves": _curves({group: group.curve for group in groups}),
        "evaluation": _curves({group: group.evaluation for group in groups}),
        "figures": _figures([group for env in study.rankings for group in study.with_figures(env)]),
        "time": _time(groups),
        "ranks": _ranks(groups),
        "runs": _runs(groups, study.options.score),
    }
    tables |= {figure.stem: _own_figure(study, figure) for figure in study.figures}
    if study.search:
        tables["search"] = _search(study.search)
    if study.aggregate:
        tables |= _across_environments(study.aggregate)
    return {f"{name}.csv": data for name, data in tables.items()}


def _ranking(groups: Sequence[Group]) -> bytes:
    keys = list(dict.fromkeys(key for group in groups for key in group.values))
    header = ["env", "place", "label", "iqm", "low", "high", "seeds", "failures", "unfinished", "metric"]
    rows = [
        [
            *(group.env, group.place, group.label, *group.score),
            *(group.seeds, group.count("failed"), group.unfinished, group.metric, group.steps_per_second),
            *(group.settings.get(key) for key in keys),
        ]
        for group in groups
    ]
    return _csv([*header, "steps_per_second", *keys], rows)


def _table(study: Study) -> bytes:
    """That of table.tex, with all its rows and digits."""
    titles, rows = study.table
    header = [f"{title} {name}" for title in titles for name in _ESTIMATE]
    cells = ([setting.label, *(part for cell in row for part in cell or [None] * 4)] for setting, row in rows.items())
    return _csv(["label", *header], cells)


def _points(curve: Curve | None, x: str = "steps") -> Iterable[Sequence[float]]:
    if not curve:
        return []
    columns = curve.x.astype(int if x == "steps" else float), curve.centre, curve.low, curve.high, curve.runs
    return zip(*(column.tolist() for column in columns), strict=True)


def _curves(curves: Mapping[Group, Curve | None], x: str = "steps") -> bytes:
    rows = ([group.env, group.label, *point] for group, curve in curves.items() for point in _points(curve, x))
    return _csv(["env", "label", x, *_ESTIMATE], rows)


def _own_figure(study: Study, figure: OwnFigure) -> bytes:
    return _curves({group: figure.curves[group] for env in study.rankings for group in study.ordered(env)}, figure.x)


def _figures(groups: Sequence[Group]) -> bytes:
    curves = ((group, name, curve) for group in groups for name, curve in group.figures.items())
    rows = ([group.env, group.label, name, *point] for group, name, curve in curves for point in _points(curve))
    return _csv(["env", "label", "figure", "steps", *_ESTIMATE], rows)


def _across_environments(aggregate: Aggregate) -> dict[str, bytes]:
    iqms = [
        [setting.label, *iqm, aggregate.runs(setting), len(aggregate.bounds)] for setting, iqm in aggregate.iqms.items()
    ]
    bounds = [[env, *bounds] for env, bounds in aggregate.bounds.items()]
    profiles = [
        [setting.label, *point]
        for setting, profile in aggregate.profiles.items()
        for point in zip(aggregate.thresholds.tolist(), *profile.tolist(), strict=True)
    ]
    chances = [[one.label, other.label, *chance] for (one, other), chance in aggregate.improvements.items()]
    return {
        "aggregate": _csv(["label", "iqm", "low", "high", "runs", "environments"], iqms),
        "normalization": _csv(["env", "low", "high", "given"], bounds),
        "profiles": _csv(["label", "threshold", "share", "low", "high"], profiles),
        "improvement": _csv(["label", "over", "probability", "low", "high"], chances),
    }


def _time(groups: Sequence[Group]) -> bytes:
    rows = [[group.env, group.label, *group.time.values()] for group in groups if group.time]
    return _csv(["env", "label", *ACTIVITIES], rows)


def _ranks(groups: Sequence[Group]) -> bytes:
    rows = []
    for group in groups:
        for run in group.runs:
            slow = run.rank_times.slow_rank
            for rank, seconds in enumerate(run.rank_times.seconds.round(4).tolist()):
                rows.append([group.env, group.label, run.name, rank, *seconds, bool(slow and slow.rank == rank)])
    return _csv(["env", "label", "folder", "rank", *ACTIVITIES, "slow"], rows)


def _runs(groups: Sequence[Group], score: str | None) -> bytes:
    fields = ["state", "steps", "ranks", "eval_return", "train_return", "steps_per_second", "error"]
    if score:
        fields.append("score")
    rows = [
        [group.env, group.label, run.name, run.seed, *(getattr(run, field) for field in fields)]
        for group in groups
        for run in group.runs
    ]
    return _csv(["env", "label", "folder", "seed", *fields], rows)


def _search(search: SearchFile) -> bytes:
    keys = list(search.candidates[0].values)
    rows = (
        [each.number, each.state, each.score, *map(each.values.get, keys), each.error] for each in search.candidates
    )
    return _csv(["number", "state", "score", *keys, "error"], rows)
