"""Submits a sweep's trials to Slurm as job arrays, and watches them. A job finds its trials in a JSON file."""

import json
import math
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from accel_opt._atomic import write_atomically
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import Status, SweepFolder
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.slurm_job import trials_of, unfiltered
from accel_opt.experiment.sweep.trial import Trial

# Slurm's default MaxArraySize is 1,001.
_LONGEST_ARRAY = 1000
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 1.0, 30.0
# A node's last writes may take this long to show on a network file system.
_SETTLE_SECONDS = 30.0


class _Job(NamedTuple):
    array: str
    task: int
    state: str

    def __str__(self) -> str:
        return f"job {self.array}_{self.task}"


def check_cluster(folder: SweepFolder) -> None:
    if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
        raise ConfigError(f"--slurm needs {missing[0]}, which is not on PATH. Run it on a cluster's login node.")
    path = str(folder.path.absolute())
    if not path.isprintable() or set(path) & set("%\\"):
        raise ConfigError(f"Slurm would misread the path {path!r}. Choose an --out without %, \\ or line breaks.")


def _sbatch(options: Mapping[str, object]) -> str:
    """Submit an array and return its id. The options go as arguments, since those win over SBATCH_* variables."""
    arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    # No option undoes these two: sbatch would wait for the jobs, or send them where squeue does not look.
    variables = {name: value for name, value in os.environ.items() if name not in ("SBATCH_WAIT", "SBATCH_CLUSTERS")}
    reply = subprocess.run(
        ["sbatch", "--parsable", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        env=variables,
    )
    # A site's wrapper may print lines of its own, and a cluster's name may follow the id.
    found = re.search(r"^(\d+)(;.*)?$", reply.stdout, re.MULTILINE)
    if reply.returncode or not found:
        reason = " ".join((reply.stderr or reply.stdout).split()) or "sbatch gave no job id"
        raise ConfigError(f"Slurm refused the jobs ({reason}). Fix `slurm` in the sweep file.")
    return found[1]


def _dealt(trials: Sequence[Trial], at_once: int) -> list[list[Trial]]:
    """Into jobs. Those of a group share one only as far as they could not all run at once anyway."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.group or trial.id, []).append(trial)
    size = math.ceil(len(trials) / at_once)
    counts = [math.ceil(len(group) / size) for group in groups.values()]
    return [group[n::count] for group, count in zip(groups.values(), counts, strict=True) for n in range(count)]


def _entry(job: Sequence[Trial], pause_at: int | None) -> dict[str, object]:
    more = {"with": [trial.id for trial in job[1:]], "pause_at": pause_at}
    return {"id": job[0].id, "ranks": job[0].ranks} | {key: value for key, value in more.items() if value}


class SlurmRunner:
    """Submits each trial that is neither done nor in the queue, and waits until all have left it."""

    def __init__(self, plan: Plan, folder: SweepFolder, board: Board, signals: list[int]) -> None:
        self._plan, self._folder, self._board, self._signals = plan, folder, board, signals
        self._batches = folder.path.absolute() / "slurm"
        self._left: dict[str, float] = {}

    def close(self) -> None:
        """The jobs outlive this process."""

    def run(self, trials: Sequence[Trial], pause_at: int | None = None) -> None:
        # The queue is read first: a trial that ends between the two reads is then done, and not submitted again.
        queue, signals = self._queue(), self._signals
        for trial in trials:
            self._board.update(trial, self._folder.trial(trial.id).status())
        watched = [trial for trial in trials if self._board.statuses[trial.id].state != "done"]
        shapes: dict[tuple[int, int], list[Trial]] = {}
        for trial in watched:
            if trial.id not in queue:
                shapes.setdefault((self._plan.cores(trial), self._gpus(trial)), []).append(trial)
        for (cores, gpus), alike in shapes.items():
            jobs = _dealt(alike, self._plan.settings.slurm.at_once)
            for start in range(0, len(jobs), _LONGEST_ARRAY):
                if not signals:
                    queue |= self._submit(jobs[start : start + _LONGEST_ARRAY], cores, gpus, pause_at)
        watched = [trial for trial in watched if trial.id in queue]

        pause, due = _FIRST_POLL_SECONDS, 0.0
        while watched and not signals:
            if time.monotonic() >= due:
                try:
                    queue = self._queue()
                except ConfigError as error:
                    self._board.say(f"{error} Trying again.")
                else:
                    watched = [trial for trial in watched if self._follow(trial, queue.get(trial.id))]
                    self._board.draw()
                due, pause = time.monotonic() + pause, min(pause * 1.2, _LAST_POLL_SECONDS)
            time.sleep(0.1)
        if watched and queue:
            arrays = sorted({job.array for job in queue.values()})
            self._board.say(f"The jobs go on. To end them: scancel {' '.join(arrays)}")

    def _gpus(self, trial: Trial) -> int:
        gpus = self._plan.settings.slurm.gpus
        by_device = {"cpu": 0, "auto": gpus or 0, "gpu": trial.gpus if gpus is None else gpus}
        return by_device[trial.device]

    def _follow(self, trial: Trial, job: _Job | None) -> bool:
        """Show how the trial stands, and return whether more may come of it."""
        folder = self._folder.trial(trial.id)
        if job:
            self._left.pop(trial.id, None)
            state = "running" if job.state in ("RUNNING", "COMPLETING") else "queued"
            self._board.update(trial, folder.progress(state, str(job)))
            return True
        status = folder.status()
        if status.state not in ("done", "failed") and not folder.summary():
            if time.monotonic() - self._left.setdefault(trial.id, time.monotonic()) < _SETTLE_SECONDS:
                return True
            status = folder.progress("failed", f"Its job was cancelled, or died. Slurm's logs are in {self._batches}")
        self._board.update(trial, status)
        return False

    def _submit(self, jobs: Sequence[list[Trial]], cores: int, gpus: int, pause_at: int | None) -> dict[str, _Job]:
        # The array is named after its file, which is written first. However this process ends, the next call
        # can tell from the queue alone which trials are in it.
        name = f"accel-opt-{secrets.token_hex(6)}"
        batch = self._batches / f"{name}.json"
        self._batches.mkdir(exist_ok=True)
        write_atomically(batch, json.dumps([_entry(job, pause_at) for job in jobs]).encode())
        trials = [trial for job in jobs for trial in job]
        for trial in trials:
            self._folder.trial(trial.id).clear_marks()

        settings = self._plan.settings.slurm
        # With exec, the signal for the batch shell reaches the process that knows what to do with it.
        command = shlex.join(["exec", sys.executable, "-P", "-m", "accel_opt.experiment.sweep.slurm_job", str(batch)])
        options: dict[str, object] = {
            "job-name": name,
            "array": f"0-{len(jobs) - 1}%{min(len(jobs), settings.at_once)}",
            "time": settings.minutes,
            "nodes": 1,
            "ntasks-per-node": 1,
            "cpus-per-task": cores,
            "export": "ALL",
            "requeue": True,
            "signal": f"B:USR1@{settings.save_seconds}",
            "output": self._batches / "%A_%a.log",
            "open-mode": "append",
            "wrap": command,
        }
        if gpus:
            options["gpus-per-node"] = gpus
        array = _sbatch(options | settings.options)
        self._board.say(f"Submitted {len(trials):,} as the job array {array}.")
        queued = {trial.id: _Job(array, task, "PENDING") for task, job in enumerate(jobs) for trial in job}
        for trial in trials:
            self._board.update(trial, Status("queued", note=str(queued[trial.id])))
        return queued

    def _queue(self) -> dict[str, _Job]:
        """The job of each trial in the queue. It asks squeue, since not every site runs sacct."""
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%F %K %T %j"]
        try:
            # In its own session, Ctrl-C does not make it look as if Slurm had failed.
            reply = subprocess.run(
                command, capture_output=True, errors="replace", timeout=120, start_new_session=True, env=unfiltered()
            )
        except subprocess.TimeoutExpired:
            raise ConfigError("squeue gave no answer in two minutes.") from None
        if reply.returncode:
            raise ConfigError(f"squeue failed: {' '.join(reply.stderr.split())}.")
        ours = {file.stem: file for file in self._batches.glob("accel-opt-*.json")}
        trial_ids: dict[str, list[list[str]]] = {}
        queue: dict[str, _Job] = {}
        for fields in (line.split(maxsplit=3) for line in reply.stdout.splitlines()):
            if len(fields) == 4 and fields[3] in ours:
                array, task, state, name = fields
                if name not in trial_ids:
                    trial_ids[name] = list(map(trials_of, json.loads(ours[name].read_bytes())))
                queue |= dict.fromkeys(trial_ids[name][int(task)], _Job(array, int(task), state))
        return queue
