"""`accel-opt sweep`, from the sweep file to the exit status."""

from pathlib import Path

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.report import write_report
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.local import LocalRunner, check_machine
from accel_opt.experiment.sweep.packing import Machine
from accel_opt.experiment.sweep.plan import Plan, load_plan
from accel_opt.experiment.sweep.slurm import SlurmRunner, check_cluster
from accel_opt.sync import launcher

_FAILED, _INTERRUPTED = 1, 130


def run_sweep(source: str | Path, out: Path | None = None, *, dry_run: bool = False, slurm: bool = False) -> int:
    """Run whatever is not done, and return the exit status."""
    if launcher.needs_mpi():
        raise ConfigError("Run a sweep without mpirun or srun. It starts each trial on the sweep file's `ranks`.")
    plan = load_plan(source)
    # No time stamp, so that the same command finds the same folder.
    folder = SweepFolder(out or Path("runs", plan.name))
    plan = folder.with_stored_ids(plan)
    _check_sources(plan, folder)
    if dry_run:
        board = Board(plan, folder)
        board.list_all()
        _introduce(plan, folder, board)
        board.say("All are valid. Nothing was run or written.")
        return 0

    if slurm:
        check_cluster(folder)
    else:
        machine = Machine.here(plan.settings.trials_per_gpu)
        check_machine(plan, machine)
    with folder.claimed(plan):
        board = Board(plan, folder)
        _introduce(plan, folder, board)
        runner = SlurmRunner(plan, folder, board) if slurm else LocalRunner(plan, folder, board, machine)
        with stop_requests(interruptible=False) as signals, board.live():
            runner.run(signals)
        if not signals:
            board.list_all()
        board.list_failures()
        board.say(board.tally())
        done = [status.state == "done" for status in board.statuses.values()]
        if not all(done):
            board.say("The same command goes on with those that are not done.")
        if signals and not all(done):
            return _INTERRUPTED
        if any(done):
            board.say(f"Report: {write_report(folder.path).page}")
    return 0 if all(done) else _FAILED


def _check_sources(plan: Plan, folder: SweepFolder) -> None:
    """Those of ``init_from``. A trial that has begun does without its own."""
    trials = [(trial.config.init_from, folder.trial(trial.id)) for trial in plan.trials if trial.config.init_from]
    for source in sorted({source for source, run in trials if not (run.checkpoints.paths() or run.summary())}):
        from accel_opt.experiment.init_from import open_source  # It imports the graph library, which takes seconds.

        open_source(source)


def _introduce(plan: Plan, folder: SweepFolder, board: Board) -> None:
    ranks = " or ".join(map(str, plan.settings.ranks))
    noun = "rank" if ranks == "1" else "ranks"
    board.say(f"{board.tally()}. Each has {ranks} {noun}. Folder: {folder.path}")
    if plan.repeats:
        board.say(f"Left out {plan.repeats:,} that would repeat another trial exactly.")
