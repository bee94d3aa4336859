"""What a sweep shows: a live table on a terminal, and elsewhere a line for each change."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from accel_opt.experiment.sweep.folder import Status, SweepFolder
from accel_opt.experiment.sweep.labels import count, printable
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.trial import Trial

# In the order of their claim to a line, when the terminal is too short for all.
_STYLES = {"running": "cyan", "failed": "red", "queued": "", "interrupted": "yellow", "pending": "dim"}
_STYLES |= {"pruned": "dim", "done": "green"}
_WIDTH_OF_A_FILE = 100_000


class Board:
    def __init__(self, plan: Plan, folder: SweepFolder, console: Console | None = None) -> None:
        self._folder = folder
        self._console = console or Console()
        if not self._console.is_terminal:
            self._console.width = _WIDTH_OF_A_FILE
        self._live: Live | None = None
        self._trials: list[Trial] = []
        self.statuses: dict[str, Status] = {}
        self.add(plan.trials)

    def add(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.id not in self.statuses:
                self._trials.append(trial)
                self.statuses[trial.id] = self._folder.trial(trial.id).status()

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        if self._console.is_interactive:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        try:
            yield
        finally:
            live, self._live = self._live, None
            if live:
                with contextlib.suppress(OSError):
                    live.stop()

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may be gone, and the trials must still be wound down.
            self._console.print(Text(printable(line)), soft_wrap=True)

    def update(self, trial: Trial, status: Status) -> None:
        before, self.statuses[trial.id] = self.statuses[trial.id], status
        if status.state != before.state and (status.state == "failed" or not self._live):
            self.say(f"{status.state:<11} {trial.id}  {trial.label}" + (f"  ({status.note})" if status.note else ""))

    def draw(self) -> None:
        if self._live:
            room, order = max(1, self._console.height - 4), list(_STYLES)
            urgent = sorted(self._trials, key=lambda trial: order.index(self.statuses[trial.id].state))[:room]
            chosen = {trial.id for trial in urgent}
            table = self._table([trial for trial in self._trials if trial.id in chosen], fold=False)
            with contextlib.suppress(OSError):
                self._live.update(Group(table, Text(self.tally())), refresh=True)

    def tally(self) -> str:
        counts = collections.Counter(status.state for status in self.statuses.values())
        parts = ", ".join(f"{counts[state]:,} {state}" for state in reversed(_STYLES) if counts[state])
        return f"{count(len(self.statuses), 'trial')}: {parts}"

    def list_all(self) -> None:
        with contextlib.suppress(OSError):
            self._console.print(self._table(self._trials, fold=True))

    def list_failures(self) -> None:
        for trial in self._trials:
            if (status := self.statuses[trial.id]).state == "failed":
                self.say(f"Failed: {trial.id}  {trial.label}")
                self.say(f"  {status.note}")
                if (log := self._folder.trial(trial.id).output_file).exists():
                    self.say(f"  Log: {log}")

    def _table(self, trials: Sequence[Trial], fold: bool) -> Table:
        rows = []
        for trial in trials:
            status = self.statuses[trial.id]
            steps = f"{status.steps:,}" + (f"/{trial.run.total_steps:,}" if trial.run else "")
            score = "" if status.score is None else f"{status.score:.1f}"
            rows.append([trial.id, status.state, steps, score, trial.label])
        table = Table(box=None, pad_edge=False)
        # Only the settings give way in a narrow terminal.
        room = self._console.width
        for column, name in enumerate(["trial", "state", "steps", "return"]):
            width = max([len(name), *(len(row[column]) for row in rows)])
            table.add_column(name, justify="right" if column > 1 else "left", no_wrap=True)
            room -= width + 2
        table.add_column("settings", no_wrap=not fold, overflow="fold" if fold else "ellipsis", max_width=max(8, room))
        for trial_id, state, *rest in rows:
            table.add_row(trial_id, Text(state, _STYLES[state]), *map(Text, rest))
        return table
