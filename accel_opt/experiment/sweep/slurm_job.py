"""What each job of a sweep's array runs: one trial, which saves when Slurm gives notice and is queued again."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.packing import Lease
from accel_opt.experiment.sweep.process import Attempt
from accel_opt.sync.placement import allowed_cores


def main(batch: Path) -> int:
    entry = json.loads(batch.read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    folder = SweepFolder(batch.parent.parent).trial(entry["id"])
    before = folder.progress("pending").steps
    with stop_requests(interruptible=False) as signals:
        try:
            attempt = Attempt(folder, entry["ranks"], Lease(tuple(allowed_cores())))
        except (ConfigError, OSError) as error:
            folder.record_failure(f"Could not start: {error}")
            raise
        while True:
            if signals:
                attempt.stop()
            if status := attempt.outcome():
                break
            time.sleep(0.1)
        print(f"Trial {entry['id']} is {status.state} at step {status.steps:,}; see {folder.output_file}", flush=True)
        if signals and status.state not in ("done", "failed") and _left_to_us(os.environ["SLURM_JOB_ID"]):
            if status.steps <= before:  # It would be queued again for ever.
                folder.record_failure("It logged no step before its job's time was up. Raise slurm.minutes.")
                return 1
            # For the last of an array, the plain job id would stand for all of them.
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
            subprocess.run(["scontrol", "requeue", job], check=True)
    return 0 if status.state == "done" else 1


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
