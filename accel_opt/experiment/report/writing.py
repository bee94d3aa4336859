"""Writes a report's files into the folder that it is about."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from accel_opt._atomic import write_atomically
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.report import page, tables
from accel_opt.experiment.report.groups import METRICS, Group, rank_runs
from accel_opt.experiment.report.runs import Run, find_runs
from accel_opt.experiment.sweep import labels

_MOST_PRINTED_ROWS, _MOST_SLOW_RANKS = 20, 5


@dataclasses.dataclass(frozen=True)
class Report:
    page: Path
    #: Each environment's groups of runs, the best first.
    rankings: dict[str, list[Group]]
    #: What a reader should know before trusting the figures.
    notes: list[str]

    def show(self) -> None:
        console = Console(width=None if Console().is_terminal else 100_000)
        for env, groups in self.rankings.items():
            console.print(Text(f"{env}, by {METRICS[groups[0].metric]}", "bold"))
            table = Table(box=None, pad_edge=False)
            for name in page.RANKING_HEADER[:-1]:
                is_text = name == "settings"
                table.add_column(name, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
            for row in page.ranking_rows(groups[:_MOST_PRINTED_ROWS]):
                table.add_row(*map(Text, row[:-1]))
            console.print(table)
            if len(groups) > _MOST_PRINTED_ROWS:
                console.print(Text(f"And {len(groups) - _MOST_PRINTED_ROWS:,} more."))
        for line in [*self.notes, f"Report: {self.page}"]:
            console.print(Text(labels.printable(line)), soft_wrap=True)


def write_report(folder: Path) -> Report:
    """``folder`` is a sweep's, a run's, or any with runs below it."""
    from accel_opt.experiment.report import pictures  # matplotlib is slow to load, and a dry run needs none.

    runs, notes = find_runs(folder)
    rankings = rank_runs(runs)
    groups = [group for ranked in rankings.values() for group in ranked]
    notes += [*_doubts(groups), *_slow_ranks(runs)]
    draws = pictures.ranking, pictures.curves, pictures.evaluation, pictures.figures, pictures.time, pictures.ranks
    makes = tables.ranking, tables.curves, tables.evaluation, tables.figures, tables.time, tables.ranks, tables.runs
    drawn = {draw.__name__: draw(rankings) for draw in draws}
    files = {f"{name}.png": png for name, png in drawn.items()}
    files |= {f"{make.__name__}.csv": make(groups) for make in makes}
    files["report.html"] = page.render(folder.resolve().name, rankings, drawn, notes)
    try:
        for name, data in files.items():
            if data:
                write_atomically(folder / name, data)
            else:
                (folder / name).unlink(missing_ok=True)  # It would show runs that are gone.
    except OSError as error:
        raise ConfigError(
            f"Cannot write the report into {folder}: {error.strerror}. Link to it from a folder that you can write to, "
            "and report on that."
        ) from None
    return Report(folder / "report.html", rankings, notes)


def _slow_ranks(runs: Sequence[Run]) -> list[str]:
    notes = [f"{run.name}: {slow}" for run in runs if (slow := run.rank_times.slow_rank)]
    if len(notes) > _MOST_SLOW_RANKS:
        notes[_MOST_SLOW_RANKS:] = [f"{len(notes):,} runs in all have a slow rank. ranks.csv marks each."]
    return notes


def _doubts(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        seeds = collections.Counter(labels.show(run.config.get("seed")) for run in group.runs if run.state == "done")
        if repeated := [seed for seed, count in seeds.items() if count > 1]:
            yield (
                f"{group.env}, {group.label}: several runs have the seed {repeated[0]}. "
                "Each counts as a seed, so the interval may be too narrow."
            )
        if unscored := group.count("done") - len(group.scores):
            yield f"{group.env}, {group.label}: {unscored} of the finished runs had no {METRICS[group.metric]} to rank."
