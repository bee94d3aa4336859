"""What each job of a sweep's array runs: its trials, which save when Slurm gives notice and are queued again."""

import functools
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.sweep.folder import Status, SweepFolder, TrialFolder
from accel_opt.experiment.sweep.packing import Lease
from accel_opt.experiment.sweep.process import Attempt, Process, Worker
from accel_opt.sync.placement import allowed_cores


def trials_of(entry: dict[str, Any]) -> list[str]:
    """Those of one job, from its entry in an array's file. Several are of one group."""
    return [entry["id"], *entry.get("with", [])]


def main(batch: Path) -> int:
    entry = json.loads(batch.read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    folders = list(map(SweepFolder(batch.parent.parent).trial, trials_of(entry)))
    pause_at, before = entry.get("pause_at"), _steps(folders)

    with stop_requests(interruptible=False) as signals:
        # A job that is queued again repeats no failure.
        waiting = _unfinished(folders, None) if int(os.environ.get("SLURM_RESTART_COUNT", 0)) else folders
        alone: list[TrialFolder] = []
        while len(waiting) > 1:
            outcomes = _wait_for(functools.partial(_worker, waiting, pause_at), waiting, signals)
            alone += [folder for folder, status in outcomes if status is None]
            waiting = [folder for folder, status in outcomes if status and status.state == "queued"]
        for folder in alone + waiting:
            _wait_for(functools.partial(Attempt, folder, entry["ranks"], pause_at=pause_at), [folder], signals)
        for folder in folders:
            status = folder.status()
            print(f"Trial {folder.path.name} is {status.state} at step {status.steps:,}; see {folder.output_file}")
        unfinished = _unfinished(folders, pause_at)
        if signals and unfinished and _left_to_us(os.environ["SLURM_JOB_ID"]):
            if _steps(folders) <= before:  # It would be queued again for ever.
                for folder in unfinished:
                    folder.record_failure("It logged no step before its job's time was up. Raise slurm.minutes.")
                return 1
            # For the last of an array, the plain job id would stand for all of them.
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
            sys.stdout.flush()
            subprocess.run(["scontrol", "requeue", job], check=True)
    return 1 if unfinished or any(folder.status().state == "failed" for folder in folders) else 0


def _unfinished(folders: list[TrialFolder], pause_at: int | None) -> list[TrialFolder]:
    statuses = ((folder, folder.status()) for folder in folders)
    return [f for f, now in statuses if now.state not in ("done", "failed") and now.steps < (pause_at or math.inf)]


def _steps(folders: list[TrialFolder]) -> int:
    return sum(folder.progress("pending").steps for folder in folders)


def _worker(folders: list[TrialFolder], pause_at: int | None, lease: Lease) -> Worker:
    worker = Worker(folders[0], lease)
    worker.give(folders, pause_at)
    worker.dismiss()
    return worker


def _wait_for(
    start: Callable[[Lease], Process], folders: list[TrialFolder], signals: list[int]
) -> list[tuple[TrialFolder, Status | None]]:
    if signals:
        return []
    try:
        process, outcomes = start(Lease(tuple(allowed_cores()))), dict[str, Status | None]()
    except (ConfigError, OSError) as error:
        for folder in folders:
            folder.record_failure(f"Could not start: {error}")
        raise
    while not process.is_over:
        if signals:
            process.stop()
        time.sleep(0.1)
        outcomes |= process.reap()
    return [(folder, outcomes[folder.path.name]) for folder in folders]


def _left_to_us(job: str) -> bool:
    """Slurm itself queues a preempted job again, and a cancelled one must stay so. Both have stopped running."""
    command = ["squeue", "--noheader", "--all", "--format=%A %T", f"--jobs={job}"]
    reply = subprocess.run(command, capture_output=True, text=True, env=unfiltered())
    return f"{job} RUNNING" in reply.stdout.splitlines()


def unfiltered() -> dict[str, str]:
    """The environment for squeue. SQUEUE_STATES, SQUEUE_PARTITION and their like would hide jobs from it."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
