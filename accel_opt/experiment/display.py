"""What a run shows while it trains."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_FRAMES = 0.2


@contextlib.contextmanager
def progress(total_steps: int, bar: bool | None) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function to call with each row of the log.

    It draws a bar on a terminal, and otherwise prints a line for each tenth of the run. ``bar`` overrides that
    guess, since a launcher hides the terminal.
    """
    console = Console(force_terminal=bar)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    display = Progress(*columns, console=console, auto_refresh=False)
    task, latest, tenths = display.add_task("", total=total_steps), None, 0
    drawn, greedy = -math.inf, None

    def show(row: dict[str, Any]) -> None:
        nonlocal latest, tenths, drawn, greedy
        latest = latest if row.get("return_mean") is None else row["return_mean"]
        greedy = row.get("eval_return_mean", greedy)
        text = f"{row['steps'] / max(row['seconds'], 1e-3):,.0f} steps/s"
        text += "" if latest is None else f", return {latest:.1f}"
        text += "" if greedy is None else f", greedy {greedy:.1f}"
        if console.is_terminal:
            due = time.monotonic() - drawn > _SECONDS_BETWEEN_FRAMES  # Drawing takes as long as a thousand steps.
            display.update(task, completed=row["steps"], description=text, refresh=due)
            drawn = time.monotonic() if due else drawn
        elif row["steps"] * 10 // total_steps > tenths:
            tenths = row["steps"] * 10 // total_steps
            print(f"{row['steps']:,} of {total_steps:,} steps, {text}", flush=True)

    with display if console.is_terminal else contextlib.nullcontext():
        yield show


def ending(summary: dict[str, Any]) -> str:
    score = summary["eval_return_mean"]
    result = "" if score is None else f", greedy return {score:.1f}"
    return f"{summary['status'].capitalize()}: {summary['steps']:,} steps in {summary['seconds']:.1f} s{result}"
