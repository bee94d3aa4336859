"""A report's pictures, as PNG. Each has a panel for each environment."""

import functools
import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.curves import Curve
from accel_opt.experiment.report.groups import METRICS, MOST_WITH_FIGURES, Group
from accel_opt.experiment.report.runs import Run
from accel_opt.experiment.sweep import labels

Rankings = Mapping[str, Sequence[Group]]

# Okabe and Ito's colours stay apart for colour-blind readers. A group has the same one in every picture.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000", "#8c6d31")
_GREY = "#b5b5b5"
_MOST_ROWS, _MOST_GREY_CURVES = 20, 100
_MOST_FIGURES, _FIGURES_ACROSS = 24, 4
_WIDTH, _DPI, _MOST_PIXELS = 10.0, 130, 30_000
_STYLE = {
    "text.parse_math": False,  # A $ in a user's value is a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "font.size": 9.5,
}


def _render(panels: Rankings, draw: Callable[[SubFigure, Sequence[Group]], None], heights: Sequence[float]) -> bytes:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page and the tables have the text in full.
        figure = Figure((_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for part, groups in zip(parts, panels.values(), strict=True):
            draw(part, groups)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=min(_DPI, _MOST_PIXELS / sum(heights)))
    return file.getvalue()


def _having(rankings: Rankings, attribute: str) -> Rankings:
    return {env: groups for env, groups in rankings.items() if any(getattr(group, attribute) for group in groups)}


def _colour(index: int) -> str:
    return _COLOURS[index] if index < len(_COLOURS) else _GREY


def _caption(group: Group) -> str:
    place = f"{group.place}. " if group.place else ""
    return textwrap.fill(place + group.label, 48, max_lines=3, placeholder=" …")


def _title(axes: Axes, groups: Sequence[Group], shown: int) -> None:
    part = f": the best {shown} of {len(groups):,} settings" if shown < len(groups) else ""
    axes.set_title(_short(groups[0].env, 70) + part, fontweight="bold")


def _short(text: str, length: int) -> str:
    return textwrap.shorten(text, 200)[:length]


def _rows_height(groups: Sequence[Group]) -> float:
    lines = max(_caption(group).count("\n") + 1 for group in groups[:_MOST_ROWS])
    return 1.1 + min(len(groups), _MOST_ROWS) * (0.16 + 0.16 * lines)


def _label_rows(axes: Axes, captions: Sequence[str]) -> None:
    axes.set_yticks(range(len(captions)), captions)
    axes.set_ylim(len(captions) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def curves(rankings: Rankings) -> bytes | None:
    return _returns(rankings, "curve", "training return")


def evaluation(rankings: Rankings) -> bytes | None:
    return _returns(rankings, "evaluation", "greedy return")


def _returns(rankings: Rankings, attribute: str, name: str) -> bytes | None:
    panels = _having(rankings, attribute)
    return _render(panels, functools.partial(_draw_curves, attribute, name), [4.6] * len(panels)) if panels else None


def _draw_curve(axes: Axes, curve: Curve, index: int, width: float) -> Line2D:
    colour, whole, above = _colour(index), curve.runs == curve.runs.max(), 3 - index / 100
    axes.fill_between(curve.steps, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(curve.steps, curve.centre, color=colour, linewidth=width / 1.5, linestyle=":", zorder=above)
    marker = "o" if np.count_nonzero(whole) < 3 else ""
    solid = np.where(whole, curve.centre, np.nan)
    return axes.plot(curve.steps, solid, color=colour, linewidth=width, marker=marker, zorder=above)[0]


def _over_steps(axes: Axes) -> None:
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()


def _draw_curves(attribute: str, name: str, part: SubFigure, groups: Sequence[Group]) -> None:
    axes, handles, captions, dotted = part.subplots(), [], [], False
    for index, group in enumerate(groups[: len(_COLOURS) + _MOST_GREY_CURVES]):
        if (curve := getattr(group, attribute)) is None:
            continue
        if index >= len(_COLOURS):
            axes.plot(curve.steps, curve.centre, color=_GREY, linewidth=0.6, zorder=1)
            continue
        handles.append(_draw_curve(axes, curve, index, 1.8))
        captions.append(_caption(group))
        dotted |= curve.runs.min() < curve.runs.max()
    if dotted:
        handles += axes.plot([], [], color="#555555", linestyle=":")
        captions.append("not every seed has a value here")
    if len(groups) > len(_COLOURS):
        handles += axes.plot([], [], color=_GREY, linewidth=0.6)
        captions.append(f"the next {min(len(groups) - len(_COLOURS), _MOST_GREY_CURVES)}")
    axes.legend(handles, captions, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8.5)
    axes.set(xlabel="environment steps, over all ranks", ylabel=f"{name} (IQM, 95% interval)")
    _over_steps(axes)
    _title(axes, groups, len(_COLOURS) + _MOST_GREY_CURVES)


def figures(rankings: Rankings) -> bytes | None:
    panels = _having({env: groups[:MOST_WITH_FIGURES] for env, groups in rankings.items()}, "figures")
    rows = [-(-len(_figure_names(groups)) // _FIGURES_ACROSS) for groups in panels.values()]
    return _render(panels, _draw_figures, [1.2 + 1.9 * count for count in rows]) if panels else None


def _figure_names(groups: Sequence[Group]) -> list[str]:
    """What environments report comes first, and the norms of single parameters last."""
    names = dict.fromkeys(name for group in groups for name in group.figures)
    return sorted(names, key=lambda name: (not name.startswith("episode/"), "_norm/" in name))[:_MOST_FIGURES]


def _draw_figures(part: SubFigure, groups: Sequence[Group]) -> None:
    names, handles = _figure_names(groups), {}
    grid = part.add_gridspec(-(-len(names) // _FIGURES_ACROSS), _FIGURES_ACROSS)
    for place, name in enumerate(names):
        axes = part.add_subplot(grid[place])
        for index, group in enumerate(groups):
            if curve := group.figures.get(name):
                handles[index] = _draw_curve(axes, curve, index, 1.2)
        _over_steps(axes)
        axes.set_title(_short(labels.printable(name), 30), fontsize=9)
        axes.locator_params(nbins=4)
    captions = [_caption(groups[index]) for index in handles]
    part.legend(list(handles.values()), captions, loc="outside lower center", ncols=3, fontsize=8.5)
    part.suptitle(f"{_short(groups[0].env, 70)}, against steps", x=0.01, horizontalalignment="left", fontweight="bold")


def ranking(rankings: Rankings) -> bytes | None:
    panels = _having(rankings, "scores")
    return _render(panels, _draw_ranking, [_rows_height(groups) for groups in panels.values()]) if panels else None


def _draw_ranking(part: SubFigure, groups: Sequence[Group]) -> None:
    axes, shown = part.subplots(), groups[:_MOST_ROWS]
    for row, group in enumerate(shown):
        (centre, low, high), scores, colour = group.score, group.scores, _colour(row)
        axes.plot([low, high], [row, row], color=colour, linewidth=9, alpha=0.3, solid_capstyle="butt")
        axes.plot(scores, [row] * len(scores), "o", color="#333333", markersize=3, alpha=0.7, zorder=3)
        axes.plot([centre], [row], "|", color=colour, markersize=15, markeredgewidth=3)
        failures = group.count("failed")
        note = labels.count(len(scores), "seed")
        if failures:
            note += f", {failures} failed"
        axes.text(1.01, row, note, transform=axes.get_yaxis_transform(), va="center", fontsize=8.5)
    _label_rows(axes, [_caption(group) for group in shown])
    axes.set_xlabel(f"{METRICS[groups[0].metric]} (IQM, 95% interval, each seed)")
    axes.grid(axis="x")
    _title(axes, groups, _MOST_ROWS)


def time(rankings: Rankings) -> bytes | None:
    panels = _having(rankings, "time")
    return _render(panels, _draw_time, [_rows_height(groups) + 0.3 for groups in panels.values()]) if panels else None


def _draw_time(part: SubFigure, groups: Sequence[Group]) -> None:
    axes, shown = part.subplots(), [group for group in groups if group.time][:_MOST_ROWS]
    _draw_shares(axes, np.array([list(group.time.values()) for group in shown]), [_caption(group) for group in shown])
    axes.set_xlabel("share of a run's time, mean over ranks and seeds")
    _title(axes, groups, _MOST_ROWS)


def ranks(rankings: Rankings) -> bytes | None:
    panels = _having(rankings, "runs_on_ranks")
    rows = [min(len(_most_uneven(groups).rank_times.seconds), _MOST_ROWS) for groups in panels.values()]
    return _render(panels, _draw_ranks, [1.4 + 0.32 * count for count in rows]) if panels else None


def _waiting(run: Run) -> np.ndarray:
    return run.rank_times.seconds[:, ACTIVITIES.index("waiting")]


def _most_uneven(groups: Sequence[Group]) -> Run:
    runs = [run for group in groups for run in group.runs_on_ranks]
    return max(runs, key=lambda run: np.ptp(_waiting(run)) / run.rank_times.seconds.sum(axis=1).max())


def _draw_ranks(part: SubFigure, groups: Sequence[Group]) -> None:
    axes, run = part.subplots(), _most_uneven(groups)
    seconds, shown = run.rank_times.seconds, np.sort(_waiting(run).argsort()[:_MOST_ROWS])
    _draw_shares(axes, seconds[shown], [f"rank {rank}" for rank in shown])
    some = f": the {len(shown)} of {len(seconds):,} that waited least" if len(shown) < len(seconds) else ""
    axes.set_xlabel(f"share of each rank's time, in the run whose ranks waited most unevenly{some}")
    axes.set_title(f"{_short(groups[0].env, 40)}: {_short(labels.printable(run.name), 50)}", fontweight="bold")


def _draw_shares(axes: Axes, seconds: np.ndarray, captions: Sequence[str]) -> None:
    """A bar for each row of ``seconds``, divided by activity."""
    totals = seconds.sum(axis=1)
    shares = seconds / np.maximum(totals, 1e-9)[:, None]
    colours = "#7fcdb4", "#9ccfee", "#f2c464", "#b9b3e6", "#e3b1cd", "#ea9566", "#d4d4d4"
    for activity, colour, share, end in zip(ACTIVITIES, colours, shares.T, shares.cumsum(axis=1).T, strict=True):
        bars = axes.barh(range(len(seconds)), share, left=end - share, height=0.7, color=colour, label=activity)
        axes.bar_label(bars, [f"{part:.0%}" if part >= 0.06 else "" for part in share], label_type="center", fontsize=8)
    for row, total in enumerate(totals):
        axes.text(1.01, row, f"{total:,.1f} s", transform=axes.get_yaxis_transform(), va="center", fontsize=8.5)
    _label_rows(axes, captions)
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside lower right", ncols=len(ACTIVITIES), fontsize=8.5)
