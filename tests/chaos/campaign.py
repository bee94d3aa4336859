"""A series of trials on one layout. A trial's fault hits the run that has resumed after the previous one."""

import dataclasses
import random
import time

from tests.chaos import faults
from tests.chaos.arena import Arena


@dataclasses.dataclass
class Tally:
    trials: int = 0
    resumptions: int = 0
    finished_runs: int = 0
    identical_runs: int = 0
    longest_end: float = 0.0


def draw(layout, count, seed, only=None):
    """So many faults' names, or with None all. Each comes once before any comes again."""
    names = sorted(name for name in faults.of(layout) if name in (only or [name]))
    count, rng, drawn = len(names) if count is None else count, random.Random(f"{seed} {layout.name}"), []
    while len(drawn) < count:
        drawn += rng.sample(names, len(names))
    return drawn[:count]


def _rehearse(arena):
    """An unharmed run, which is the reference and fills the compile cache. Compiling may outlast a short time-out."""
    arena.variables, variables = arena.variables | {"ACCEL_OPT_TIMEOUT": arena.rules.hang}, arena.variables
    arena.start()
    arena.wait(arena.under_way, "the start")
    arena.start_up = time.monotonic() - arena.started
    if arena.layout.command == "serve":  # Or a worker might come too late, and wait out that long time-out.
        arena.wait(arena.is_done, "the end")
        for worker in arena.commands[1:]:
            worker.process.kill()
    arena.finish()
    arena.variables, arena.reference = variables, arena.results if arena.layout.exact else None
    arena.finished_runs = 0


def run(layout, names, seed, home, rules, report=lambda line: None, *, rehearse=True):
    """Raises Violation at the first broken promise. The seed decides each trial's victim and step."""
    tally = Tally()
    with Arena(layout, home, rules) as arena:
        if rehearse:
            _rehearse(arena)
        for number, name in enumerate(names):
            try:
                faults.strike(arena, name, random.Random(f"{seed} {layout.name} {number}"))
            except Exception as error:
                error.add_note(f"In trial {number + 1}, {name}, of {layout.name}. See {home}")
                raise
            seconds = arena.seconds_to_end
            report(f"{layout.name} {number + 1}: {name}, {f'over in {seconds:.1f} s' if seconds else 'went on'}")
            tally.trials, tally.longest_end = tally.trials + 1, max(tally.longest_end, seconds or 0)
        if arena.commands or arena.out.exists():
            arena.finish()
        counts = {name: getattr(arena, name) for name in ("resumptions", "finished_runs", "identical_runs")}
    return dataclasses.replace(tally, **counts)
