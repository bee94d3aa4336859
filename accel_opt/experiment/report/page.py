"""A report as one HTML page, which has no script and loads nothing.

It is built as a tree of elements, so that whatever a user wrote is escaped on the way out.
"""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.groups import METRICS, Group
from accel_opt.experiment.sweep import labels

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 64rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem }
img { max-width: 100% }
.scroll { overflow-x: auto; margin: 0.8rem 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid #e2e2e2; text-align: left; vertical-align: top }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.aside { color: #5c5c5c }
.warning { border-left: 4px solid #d55e00; padding-left: 0.8rem }
summary { cursor: pointer }
"""
_TEXT_COLUMNS = ("settings", "env.id", "folder", "state", "error", "key", "value")
RANKING_HEADER = ("#", "settings", "IQM", "95% interval", "seeds", "failures", "unfinished", "steps/s")


def _figure(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def ranking_rows(groups: Sequence[Group]) -> list[list[str]]:
    rows = []
    for group in groups:
        centre, low, high = map(_figure, group.score)
        counts = map(str, (len(group.scores), group.count("failed"), group.unfinished))
        rate = f"{group.steps_per_second:,.0f}" if group.steps_per_second else ""
        interval = f"{low} to {high}" if low else ""
        rows.append([str(group.place or ""), group.label, centre, interval, *counts, rate])
    return rows


def _add(parent: Element, tag: str, text: str = "", kind: str = "") -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {})
    element.text = labels.printable(text)
    return element


def _table(parent: Element, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = _add(_add(parent, "div", kind="scroll"), "table")
    for number, row in enumerate([header, *rows]):
        line = _add(table, "tr")
        for name, text in zip(header, row, strict=True):
            _add(line, "td" if number else "th", text, "" if name in _TEXT_COLUMNS else "figure")


def _picture(parent: Element, png: bytes | None, description: str, otherwise: str) -> None:
    if png:
        SubElement(parent, "img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=description)
    else:
        _add(parent, "p", otherwise, "aside")


def _folded(parent: Element, title: str) -> Element:
    details = _add(parent, "details")
    _add(details, "summary", title)
    return details


def render(
    title: str, rankings: Mapping[str, Sequence[Group]], pictures: Mapping[str, bytes | None], notes: Sequence[str]
) -> bytes:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"{title}: accel-opt report")
    _add(head, "style").text = _STYLE

    groups = [group for groups in rankings.values() for group in groups]
    done, failed = (sum(group.count(state) for group in groups) for state in ("done", "failed"))
    unfinished = sum(group.unfinished for group in groups)
    _add(body, "h1", title)
    _add(body, "p", f"Runs: {done:,} done, {failed:,} failed, {unfinished:,} unfinished. Settings: {len(groups):,}.")
    for note in notes:
        _add(body, "p", note, "warning")

    _add(body, "h2", "Ranking")
    method = "IQM is the mean of the middle half of the finished seeds. Its interval comes from resampling them"
    _add(body, "p", f"{method}, and with fewer than ten or so it is too narrow.", "aside")
    for env, ranked in rankings.items():
        _add(body, "h3", f"{env}, by {METRICS[ranked[0].metric]}")
        _table(body, RANKING_HEADER, ranking_rows(ranked))
    _picture(body, pictures["ranking"], "Each setting's score with its interval", "No finished run has a score.")

    _add(body, "h2", "Learning curves")
    _picture(body, pictures["curves"], "Training return against steps", "No run has logged an episode.")
    _picture(body, pictures["evaluation"], "Greedy return against steps", "No run has eval.every_steps.")

    _add(body, "h2", "Diagnostics")
    _picture(body, pictures["figures"], "The log's other figures against steps", "No run has logged another figure.")

    _add(body, "h2", "Where the time went")
    _picture(body, pictures["time"], "Each setting's time by activity", "No finished run has recorded its time.")
    if timed := [[group.env, group.label, *map(_figure, group.time.values())] for group in groups if group.time]:
        _table(_folded(body, "In seconds"), ["env.id", "settings", *ACTIVITIES], timed)
    _add_ranks(body, groups, pictures["ranks"])

    _add_runs(body, groups)
    return b"<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html").encode()


def _add_ranks(body: Element, groups: Sequence[Group], png: bytes | None) -> None:
    if runs := [run for group in groups for run in group.runs_on_ranks]:
        _add(body, "h3", "By rank")
        _picture(body, png, "Each rank's time by activity", "")
        rows = [
            [run.name, str(rank), *map(_figure, seconds)]
            for run in runs
            for rank, seconds in enumerate(run.rank_times.seconds.tolist())
        ]
        _table(_folded(body, "Every run's ranks, in seconds"), ["folder", "rank", *ACTIVITIES], rows)


def _add_runs(body: Element, groups: Sequence[Group]) -> None:
    runs = [(group, run) for group in groups for run in group.runs]
    if failures := [[run.name, group.label, run.error] for group, run in runs if run.state == "failed"]:
        _add(body, "h2", "Failures")
        _table(body, ["folder", "settings", "error"], failures)
    _add(body, "h2", "Details")
    rows = [
        [
            *(run.name, group.label, labels.show(run.config.get("seed", "")), run.state),
            *(f"{run.steps:,}", _figure(run.eval_return), _figure(run.train_return)),
        ]
        for group, run in runs
    ]
    header = ["folder", "settings", "seed", "state", "steps", "greedy return", "training return"]
    _table(_folded(body, "Every run"), header, rows)
    shared = [
        [key, labels.show(value)]
        for key, value in groups[0].settings.items()
        if all(key in group.settings and group.settings[key] == value for group in groups)
    ]
    _table(_folded(body, "Settings that all runs share"), ["key", "value"], shared)
