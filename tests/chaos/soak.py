"""A long run, in which no process may grow."""

import collections
import statistics
import time
from typing import NamedTuple

from tests.chaos import audit, faults
from tests.chaos.arena import Arena
from tests.chaos.audit import require
from tests.chaos.switchboard import Order

MOST_GROWTH = 2 << 20
_SAMPLES = 200
# The replica check is compiled at its first use, which must fall into the warm-up however slow the run is.
_SETTINGS = {"total_steps": 10**9, "sync.check_every": 50}
# So many of a server's workers are killed and replaced in the course of the run.
_TURNOVER = 9


class Growth(NamedTuple):
    """From the start of the judged span to its end."""

    resident: float
    bytes: float
    descriptors: int
    threads: int


def growth(samples):
    """The first quarter is for warming up. Files that a save opens come and go, so the fewest count."""
    tenth = len(samples) // 10
    early, late = samples[len(samples) // 4 :][:tenth], samples[-tenth:]
    (early_bytes, *early_counts), (late_bytes, *late_counts) = zip(*early, strict=True), zip(*late, strict=True)
    counts = [min(after) - min(before) for before, after in zip(early_counts, late_counts, strict=True)]
    return Growth(late_bytes[-1], statistics.median(late_bytes) - statistics.median(early_bytes), *counts)


def require_flat(process, grown):
    require(grown.bytes <= MOST_GROWTH, f"{process} grew by {grown.bytes / 2**20:.1f} MiB")
    require(grown.descriptors <= 0, f"{process} has {grown.descriptors} more descriptors")
    require(grown.threads <= 0, f"{process} has {grown.threads} more threads")


def _replace_a_worker(arena):
    """The first one stays. Until the new one has joined the server lacks a socket, and no sample may see that."""
    arena.commands[-1].process.kill()
    arena.add_worker()
    require(arena.wait(lambda: "Training on" in arena.commands[-1].output, "a new worker"), "the run ended")


def run(layout, seconds, pace, home, rules, *, leak=False):
    """Returns the steps taken, and each lasting process's growth. ``pace`` is the seconds that a step takes."""
    with Arena(layout.changed(**_SETTINGS), home, rules, {"ACCEL_OPT_TIMEOUT": rules.hang}) as arena:
        arena.board.microseconds_per_step = round(pace * 1e6)
        arena.start()
        require(arena.wait(arena.under_way, "the start"), "the run did not start")
        [folder], start, series = arena.under_way(), time.monotonic(), collections.defaultdict(list)
        if leak:
            host = (arena.processes("environment") or arena.processes("rank", "worker"))[0]
            arena.board.target, arena.board.order = host.pid, Order.LEAK
        lasting = [p for p in arena.processes() if p.pid != arena.commands[-1].process.pid or p.role != "worker"]
        for number in range(1, _SAMPLES + 1):
            time.sleep(max(0, start + seconds * number / _SAMPLES - time.monotonic()))
            require(arena.wait_for_steps(1), "the run ended")
            for process in lasting:
                require(usage := process.usage(), f"{process} has ended")
                series[process].append(usage)
            if layout.command == "serve" and number % (_SAMPLES // _TURNOVER) == 0:
                _replace_a_worker(arena)
        faults.stop(arena)
        arena.settle()
        require(audit.summary(folder).get("status") == "interrupted", "the run did not stop in order")
        grown = {process: growth(samples) for process, samples in series.items()}
        for process, its in grown.items():
            require_flat(process, its)
        return audit.summary(folder)["steps"], grown
