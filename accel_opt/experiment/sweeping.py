"""`accel-opt sweep`, from the sweep file to the exit status."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.report import write_report
from accel_opt.experiment.search.searching import Search
from accel_opt.experiment.stopping import INTERRUPTED, stop_requests
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.local import LocalRunner, check_machine
from accel_opt.experiment.sweep.packing import Machine
from accel_opt.experiment.sweep.plan import Plan, load_plan
from accel_opt.experiment.sweep.slurm import SlurmRunner, check_cluster
from accel_opt.experiment.sweep.trial import Trial
from accel_opt.sync import launcher

_FAILED = 1


def run_sweep(source: str | Path, out: Path | None = None, *, dry_run: bool = False, slurm: bool = False) -> int:
    """Run whatever is not done, and return the exit status."""
    if launcher.needs_mpi():
        raise ConfigError("Run a sweep without mpirun or srun. It starts each trial on the sweep file's `ranks`.")
    plan = load_plan(source)
    # No time stamp, so that the same command finds the same folder.
    folder = SweepFolder(out or Path("runs", plan.name))
    plan = folder.with_stored_ids(plan)
    search = Search(plan, folder) if plan.settings.search else None
    plan = search.plan if search else plan
    kinds = [*plan.trials, *(search.examples if search else ())]
    _check_sources(kinds, folder)
    if dry_run:
        board = Board(plan, folder)
        if plan.trials:
            board.list_all()
        _introduce(plan, folder, board)
        board.say("All are valid. Nothing was run or written.")
        return 0

    if slurm:
        check_cluster(folder)
    else:
        machine = Machine.here(plan.settings.trials_per_gpu)
        check_machine(kinds, machine)
    with folder.claimed(plan):
        board = Board(plan, folder)
        _introduce(plan, folder, board)
        with stop_requests(interruptible=False) as signals, board.live():
            runner = (
                SlurmRunner(plan, folder, board, signals)
                if slurm
                else LocalRunner(plan, folder, board, machine, signals)
            )
            with contextlib.closing(runner):
                if search:
                    finished = search.run(board, runner.run)
                else:
                    runner.run(plan.trials)
                    finished = all(status.state == "done" for status in board.statuses.values())
        if not (signals or search):
            board.list_all()
        board.list_failures()
        board.say(board.tally())
        if not finished:
            board.say("The same command goes on with those that are not done.")
        if signals and not finished:
            return INTERRUPTED
        if search and search.file.result:
            for line in [*search.file.result.lines(search.file.objective), f"Config: {folder.path / 'best.yaml'}"]:
                board.say(line)
        if any(status.state == "done" for status in board.statuses.values()):
            _report(folder, board)
    return 0 if finished else _FAILED


def _report(folder: SweepFolder, board: Board) -> None:
    try:
        report = write_report(folder.path)
    except ConfigError as error:
        raise ConfigError(f"The trials are kept, but there is no report. {error}") from None
    for line in [*report.notes, f"Report: {report.page}"]:
        board.say(line)


def _check_sources(trials: Sequence[Trial], folder: SweepFolder) -> None:
    """Those of ``init_from``. A trial that has begun does without its own."""
    runs = [(trial.run.init_from, folder.trial(trial.id)) for trial in trials if trial.run and trial.run.init_from]
    for source in sorted({source for source, run in runs if not (run.checkpoints.paths() or run.summary())}):
        from accel_opt.experiment.init_from import open_source  # It imports the graph library, which takes seconds.

        open_source(source)


def _introduce(plan: Plan, folder: SweepFolder, board: Board) -> None:
    ranks = " or ".join(map(str, plan.settings.ranks))
    noun = "rank" if ranks == "1" else "ranks"
    what = board.tally()
    if search := plan.settings.search:
        what = f"A search of {labels.count(search.budget, 'setting')}, in up to {plan.settings.count():,} trials"
    board.say(f"{what}. Each has {ranks} {noun}. Folder: {folder.path}")
    if plan.repeats:
        board.say(f"Left out {plan.repeats:,} that would repeat another trial exactly.")
    if not search and (groups := [trial.group for trial in plan.trials if trial.group]):
        board.say(f"{len(groups):,} of them share {labels.count(len(set(groups)), 'compiled program')}.")
