"""Pictures with a line for each setting: logged figures, and performance profiles."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D

from accel_opt.experiment.report.aggregate import Aggregate
from accel_opt.experiment.report.curves import Curve
from accel_opt.experiment.report.groups import Group
from accel_opt.experiment.report.joining import Setting
from accel_opt.experiment.report.sheet import GREY, Sheet
from accel_opt.experiment.report.study import OwnFigure, Study

_MOST_PANELS, _MOST_GREY_CURVES = 60, 100
_MOST_FIGURES, _FIGURES_ACROSS = 24, 4
# In inches.
_LEAST_PANEL_WIDTH, _MOST_PANEL_HEIGHT = 1.6, 3.0


def _draw_bands(axes: Axes, bands: Mapping[Setting, Sequence[np.ndarray]]) -> None:
    """From each setting's x and the ends of its intervals, wherever it has one."""
    outlines, colours = [], []
    for setting, (x, low, high) in bands.items():
        known = np.isfinite(low) & ((high > 0) if axes.get_yscale() == "log" else True)
        for start, end in np.flatnonzero(np.diff(np.r_[False, known, False])).reshape(-1, 2):
            outlines.append(np.r_[np.c_[x, low][start:end], np.c_[x, high][start:end][::-1]])
            colours.append(setting.colour or GREY)
    if outlines:
        axes.add_collection(PolyCollection(outlines, facecolors=colours, alpha=0.15, linewidths=0), autolim=False)
        axes.update_datalim(np.concatenate(outlines))


def _draw_curves(axes: Axes, curves: Mapping[Setting, Curve], width: float, scale: str = "linear") -> None:
    if scale == "log":
        axes.set_yscale("log")
    coloured = {setting: curve for setting, curve in curves.items() if setting.colour}
    _draw_bands(axes, {setting: (curve.x, curve.low, curve.high) for setting, curve in coloured.items()})
    for index, (setting, curve) in enumerate(coloured.items()):
        colour, whole, above = setting.colour, curve.runs == curve.runs.max(), 3 - index / 100
        if not whole.all():
            axes.plot(curve.x, curve.centre, color=colour, linewidth=width / 1.5, linestyle=":", zorder=above)
        marker, solid = "o" if np.count_nonzero(whole) < 3 else "", np.where(whole, curve.centre, np.nan)
        axes.plot(curve.x, solid, color=colour, linewidth=width, marker=marker, markersize=3, zorder=above)
    if grey := [np.c_[curve.x, curve.centre] for setting, curve in curves.items() if not setting.colour]:
        # One run that diverged would otherwise flatten the lines that matter.
        axes.add_collection(LineCollection(grey, colors=GREY, linewidths=0.4, zorder=0.9), autolim=not coloured)
        axes.update_datalim([(curve.x[-1], 0) for curve in curves.values()], updatey=False)
        axes.autoscale_view()
    axes.set_xlim(left=0)


def _key(setting: Setting) -> tuple[Artist, str]:
    return Line2D([], [], color=setting.colour, linewidth=2), setting.label


def _legend(study: Study, sheet: Sheet, panels: Collection[Mapping[Setting, Curve]]) -> None:
    drawn = {setting for curves in panels for setting in curves}
    entries = [_key(setting) for setting in study.settings if setting.colour and setting in drawn]
    if others := len(drawn) - len(entries):
        entries.append((Line2D([], [], color=GREY, linewidth=0.8), f"{others:,} more"))
    if any(setting.colour and np.ptp(curve.runs) for curves in panels for setting, curve in curves.items()):
        entries.append((Line2D([], [], color="#555555", linewidth=1, linestyle=":"), "seeds missing"))
    sheet.legend(entries)


def figure(drawn: OwnFigure, study: Study, sheet: Sheet) -> None:
    """A panel for each environment."""
    having = {
        env: curves
        for env in study.rankings
        if (curves := {study.setting_of[g]: curve for g in study.ordered(env) if (curve := drawn.curves[g])})
    }
    envs = list(having)[:_MOST_PANELS]
    most_grey, panels, shown = max(_MOST_GREY_CURVES // len(envs), 10), [], []
    for env in envs:
        grey = [setting for setting in having[env] if not setting.colour][:most_grey]
        shown.append({setting: curve for setting, curve in having[env].items() if setting.colour or setting in grey})
        _draw_curves(axes := sheet.axes(), shown[-1], 1.4, drawn.scale)
        panels.append((axes, study.env_label(env), study.figure_label(drawn.name)))
    rows = -(-len(panels) // min(4, max(1, int(sheet.width / _LEAST_PANEL_WIDTH))))
    across = -(-len(panels) // rows)
    sheet.grid(panels, study.figure_label(drawn.x), across, min(0.62 * sheet.width / across, _MOST_PANEL_HEIGHT))
    _legend(study, sheet, shown)
    if (count := sum(map(len, shown))) < (total := sum(map(len, having.values()))):
        sheet.line(f"{count:,} of {total:,} curves. {drawn.stem}.csv has all.")


def _figure_names(groups: Sequence[Group]) -> list[str]:
    """The score and what environments report come first, and the norms of single parameters last."""
    names = dict.fromkeys(name for group in groups for name in group.figures)
    return sorted(names, key=lambda name: (name != groups[0].metric, not name.startswith("episode/"), "_norm/" in name))


def other_figures(study: Study, sheet: Sheet) -> None:
    """For each environment, a small panel for each figure."""
    total = shown = 0
    for env, ranked in study.rankings.items():
        groups = study.with_figures(env)
        names = _figure_names(groups)
        total += len(names)
        if not names or min(len(names), _MOST_FIGURES) > _MOST_PANELS - shown:
            continue
        curves = {
            name: {study.setting_of[group]: group.figures[name] for group in groups if name in group.figures}
            for name in names[:_MOST_FIGURES]
        }
        panels = [(sheet.axes(), study.figure_label(name), "") for name in curves]
        for (axes, _, _), own in zip(panels, curves.values(), strict=True):
            _draw_curves(axes, own, 1.0)
        part = f": the first {len(groups)} of {len(ranked):,} settings" if len(groups) < len(ranked) else ""
        sheet.line(f"{study.env_label(env)}, against {study.figure_label('steps')}{part}", bold=True)
        sheet.grid(panels, "", _FIGURES_ACROSS, 1.15 if len(panels) > 2 else 2.2)
        _legend(study, sheet, curves.values())
        shown += len(panels)
    if shown < total:
        sheet.line(f"{shown} of {total:,} panels. figures.csv has all.")


def profiles(aggregate: Aggregate, sheet: Sheet) -> None:
    axes, thresholds = sheet.axes(), aggregate.thresholds
    _draw_bands(axes, {setting: (thresholds, *profile[1:]) for setting, profile in aggregate.profiles.items()})
    for setting, (share, _, _) in aggregate.profiles.items():
        axes.plot(thresholds, share, color=setting.colour, linewidth=1.4)
    axes.set(xlim=(thresholds[0], thresholds[-1]), ylim=(-0.02, 1.02))
    height = min(0.5 * sheet.width, _MOST_PANEL_HEIGHT)
    sheet.grid([(axes, "", "share of runs above τ")], "normalized score τ", 1, height)
    sheet.legend([_key(setting) for setting in aggregate.profiles])
    if len(aggregate.profiles) < len(aggregate.iqms):
        sheet.line(f"{len(aggregate.profiles)} of {len(aggregate.iqms):,} settings.")
