"""Writes a report's files into the folder that it is about."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from accel_opt.experiment.report import latex, sections, tables
from accel_opt.experiment.report.files import PAGE, replace_files, users_files
from accel_opt.experiment.report.groups import Group
from accel_opt.experiment.report.study import Study
from accel_opt.experiment.report_settings import ReportSettings, validate_report_settings
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.folder import SweepFolder

_MOST_PRINTED_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Report:
    page: Path
    study: Study
    #: What a reader should know before trusting the figures.
    notes: list[str]

    @property
    def rankings(self) -> dict[str, list[Group]]:
        """Each environment's groups of runs, the best first."""
        return self.study.rankings

    def show(self) -> None:
        console = Console(width=None if Console().is_terminal else 100_000)
        for env, groups in self.rankings.items():
            rows = [row[:-1] for row in sections.ranking_rows(groups)]
            _print_table(console, self.study.heading(env), sections.RANKING_HEADER[:-1], rows)
        if aggregate := self.study.aggregate:
            title = f"Across {len(aggregate.bounds)} environments, by normalized score"
            _print_table(console, title, sections.AGGREGATE_HEADER, sections.aggregate_rows(aggregate))
        for line in [*self.notes, f"Report: {self.page}"]:
            console.print(Text(labels.printable(line)), soft_wrap=True)


def _print_table(console: Console, title: str, header: tuple[str, ...], rows: list[list[str]]) -> None:
    console.print(Text(title, "bold"))
    table = Table(box=None, pad_edge=False)
    for name in header:
        is_text = name == "settings"
        table.add_column(name, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows[:_MOST_PRINTED_ROWS]:
        table.add_row(*map(Text, row))
    console.print(table)
    if len(rows) > _MOST_PRINTED_ROWS:
        console.print(Text(f"And {len(rows) - _MOST_PRINTED_ROWS:,} more."))


def stored_settings(folder: Path) -> ReportSettings:
    """Those in the folder's sweep.json, or else the defaults."""
    manifest = SweepFolder(folder).manifest() if (folder / "trials").is_dir() else None
    return validate_report_settings((manifest or {}).get("report"), f"{folder / 'sweep.json'}: report")


def write_report(folder: Path, settings: ReportSettings | None = None) -> Report:
    """``folder`` is a sweep's, a run's, or any with runs below it.

    Settings that do not fit the runs raise ConfigError before any file is changed.
    """
    study = Study(folder, settings or stored_settings(folder))
    with _without_collecting() if len(study.rankings) == 1 else contextlib.nullcontext():
        from accel_opt.experiment.report import pictures  # matplotlib is slow to load, and a dry run needs none.

        drawn = pictures.all_pictures(study)
    files = drawn | tables.all_tables(study) | {"table.tex": latex.table(study)}
    kept = users_files(folder, files)
    notes = study.notes + [
        f"{name} is not from this report: it is your own, or was edited. Rename it to get the report's."
        for name in kept
    ]
    files = {name: data for name, data in files.items() if name not in kept}
    replace_files(folder, files | {PAGE: sections.render(study, drawn, notes)})
    return Report(folder / PAGE, study, notes)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """matplotlib makes so many objects that Python would search all of JAX's for garbage, several times over.

    The pictures' garbage stays until the end, so this is only for a report with few panels.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
