"""Which pictures a report has."""

import functools
from collections.abc import Callable, Iterator

from accel_opt.experiment.report import curve_pictures, row_pictures, search_picture, sheet
from accel_opt.experiment.report.study import OwnFigure, Study

# In inches, of those that are for the page. The settings have that of those for a paper.
_WIDTH = 8.5

_Draw = Callable[[Study, sheet.Sheet], None]


def all_pictures(study: Study) -> dict[str, bytes]:
    """By file name."""
    files, kinds = {}, list(dict.fromkeys(["png", *study.options.formats]))
    for stem, draw, width in _planned(study):
        for kind, data in sheet.render(functools.partial(draw, study), width, kinds).items():
            files[f"{stem}.{kind}"] = data
    return files


def _planned(study: Study) -> Iterator[tuple[str, _Draw, float]]:
    """The name, the drawing and the width of each picture that has something to show."""
    groups, paper = study.groups, study.options.width
    if study.search:
        yield "search", search_picture.history, paper
    if any(group.scores for group in groups):
        yield "ranking", row_pictures.ranking, _WIDTH
    for returns in (
        OwnFigure("return_mean", "steps", "linear", "curves", {group: group.curve for group in groups}),
        OwnFigure("eval_return_mean", "steps", "linear", "evaluation", {group: group.evaluation for group in groups}),
    ):
        if any(returns.curves.values()):
            yield returns.stem, functools.partial(curve_pictures.figure, returns), _WIDTH
    if any(group.figures for env in study.rankings for group in study.with_figures(env)):
        yield "figures", curve_pictures.other_figures, _WIDTH
    if any(group.time for group in groups):
        yield "time", row_pictures.time, _WIDTH
    if any(group.runs_on_ranks for group in groups):
        yield "ranks", row_pictures.ranks, _WIDTH
    for figure in study.figures:
        yield figure.stem, functools.partial(curve_pictures.figure, figure), paper
    if aggregate := study.aggregate:
        yield "aggregate", lambda _, on: row_pictures.aggregate_iqms(aggregate, on), paper
        if aggregate.profiles:
            yield "profiles", lambda _, on: curve_pictures.profiles(aggregate, on), paper
        if aggregate.improvements:
            yield "improvement", lambda _, on: row_pictures.improvement(aggregate, on), paper
