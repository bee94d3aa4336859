"""A report's figures as CSV."""

import collections
import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.curves import Curve
from accel_opt.experiment.report.groups import MOST_WITH_FIGURES, Group
from accel_opt.experiment.sweep import labels

_POINT = "steps", "iqm", "low", "high", "seeds"


def _cell(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    # A spreadsheet would run text that starts like a formula, even within quotes.
    text = labels.show(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in [header, *rows])
    return text.getvalue().encode()


def ranking(groups: Sequence[Group]) -> bytes:
    keys = list(dict.fromkeys(key for group in groups for key in group.values))
    header = ["env", "place", "label", "iqm", "low", "high", "seeds", "failures", "unfinished", "metric"]
    rows = [
        [
            *(group.env, group.place, group.label, *group.score),
            *(len(group.scores), group.count("failed"), group.unfinished, group.metric, group.steps_per_second),
            *(group.settings.get(key) for key in keys),
        ]
        for group in groups
    ]
    return _csv([*header, "steps_per_second", *keys], rows)


def _points(curve: Curve | None) -> Iterable[Sequence[float]]:
    columns = (curve.steps.astype(int), curve.centre, curve.low, curve.high, curve.runs) if curve else ()
    return zip(*(column.tolist() for column in columns), strict=True)


def curves(groups: Sequence[Group]) -> bytes:
    rows = [[group.env, group.label, *point] for group in groups for point in _points(group.curve)]
    return _csv(["env", "label", *_POINT], rows)


def evaluation(groups: Sequence[Group]) -> bytes:
    rows = [[group.env, group.label, *point] for group in groups for point in _points(group.evaluation)]
    return _csv(["env", "label", *_POINT], rows)


def figures(groups: Sequence[Group]) -> bytes:
    rows, seen = [], collections.Counter[str]()
    for group in groups:
        seen[group.env] += 1
        for name, curve in group.figures.items() if seen[group.env] <= MOST_WITH_FIGURES else ():
            rows += [[group.env, group.label, name, *point] for point in _points(curve)]
    return _csv(["env", "label", "figure", *_POINT], rows)


def time(groups: Sequence[Group]) -> bytes:
    rows = [[group.env, group.label, *group.time.values()] for group in groups if group.time]
    return _csv(["env", "label", *ACTIVITIES], rows)


def ranks(groups: Sequence[Group]) -> bytes:
    rows = []
    for group in groups:
        for run in group.runs:
            slow = run.rank_times.slow_rank
            for rank, seconds in enumerate(run.rank_times.seconds.round(4).tolist()):
                rows.append([group.env, group.label, run.name, rank, *seconds, bool(slow and slow.rank == rank)])
    return _csv(["env", "label", "folder", "rank", *ACTIVITIES, "slow"], rows)


def runs(groups: Sequence[Group]) -> bytes:
    fields = ["state", "steps", "ranks", "eval_return", "train_return", "steps_per_second", "error"]
    rows = [
        [group.env, group.label, run.name, run.config.get("seed"), *(getattr(run, field) for field in fields)]
        for group in groups
        for run in group.runs
    ]
    return _csv(["env", "label", "folder", "seed", *fields], rows)
