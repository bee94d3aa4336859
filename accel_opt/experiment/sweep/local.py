"""Runs a sweep's trials on this machine, as many at a time as its cores and GPUs allow."""

import dataclasses
import itertools
import math
import signal
import time
from collections.abc import Sequence

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.locks import Pulse
from accel_opt.experiment.stopping import ECHO_SECONDS
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import Status, SweepFolder
from accel_opt.experiment.sweep.packing import Lease, Machine
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.process import Attempt, Process, Worker, find_mpirun, wait_for_news
from accel_opt.experiment.sweep.trial import Trial

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1.0


def check_machine(trials: Sequence[Trial], machine: Machine) -> None:
    if any(trial.ranks > 1 for trial in trials):
        find_mpirun()
    if not machine.gpus and any(trial.device == "gpu" for trial in trials):
        raise ConfigError(
            "device is gpu, but JAX has none here. Install the extra `cuda` and check CUDA_VISIBLE_DEVICES, "
            "set device to cpu, or use --slurm."
        )


class LocalRunner:
    """A worker gets one trial at a time on a CPU, and an equal share of all on a GPU. It may live until ``close``."""

    def __init__(self, plan: Plan, folder: SweepFolder, board: Board, machine: Machine, signals: list[int]) -> None:
        self._plan, self._folder, self._board, self._machine, self._signals = plan, folder, board, machine, signals
        #: Each with its group, if it is a worker.
        self._processes: dict[Process, str | None] = {}
        self._waiting: dict[str, Trial] = {}
        self._running: dict[str, Trial] = {}
        # Trials that another process holds, such as those of a killed sweep that are still saving.
        self._elsewhere: list[Trial] = []
        self._pulses: dict[str, Pulse] = {}
        self._pause_at: int | None = None
        self._per_gpu = 1

    def run(self, trials: Sequence[Trial], pause_at: int | None = None) -> None:
        """Give one attempt to each that is not done."""
        for trial in () if self._signals else trials:
            self._sort(trial, self._board.statuses[trial.id])
        grouped = sum(
            bool(trial.group) and trial.device != "cpu" for trial in [*self._waiting.values(), *self._elsewhere]
        )
        self._pause_at, self._per_gpu = pause_at, math.ceil(grouped / max(1, self._machine.gpu_slots))
        looked, news = 0.0, True
        while not self._signals and (self._waiting or self._running or self._elsewhere):
            if news:  # Else no more would fit than last time.
                self._feed_workers()
                self._start_what_fits()
            if news := time.monotonic() - looked > _LOOK_SECONDS:
                looked = time.monotonic()
                self._look()
            wait_for_news(self._processes, _POLL_SECONDS)
            news |= self._reap()
        if self._signals:
            self.close()

    def _sort(self, trial: Trial, status: Status) -> None:
        if status.state == "running":
            self._elsewhere.append(trial)
        elif status.state != "done":
            self._waiting[trial.id] = trial

    def _idle_workers(self) -> list[Worker]:
        return [process for process in self._processes if isinstance(process, Worker) and process.is_idle]

    def _job(self, group: str | None, lease: Lease) -> list[Trial]:
        members = (trial for trial in self._waiting.values() if trial.group == group)
        return list(itertools.islice(members, self._per_gpu if lease.gpus else 1))

    def _feed_workers(self) -> None:
        """One whose group is through makes room for the other trials."""
        for worker in self._idle_workers():
            if job := self._job(self._processes[worker], worker.lease):
                self._begin(job, worker.lease, worker)
        for worker in self._idle_workers() if self._waiting else ():
            worker.dismiss()

    def _start_what_fits(self) -> None:
        """A small trial may pass a large one that does not fit. The list only shrinks, so none waits for ever."""
        refused = set()
        for trial in [] if self._machine.full else list(self._waiting.values()):
            need = self._plan.cores(trial), 0 if trial.device == "cpu" else trial.gpus
            if need in refused or trial.id not in self._waiting:
                continue
            if lease := self._machine.lend(*need, len(self._waiting) + len(self._running)):
                self._begin(self._job(trial.group, lease) if trial.group else [trial], lease, None)
            else:
                refused.add(need)

    def _begin(self, job: list[Trial], lease: Lease, worker: Worker | None) -> None:
        for trial in job:
            del self._waiting[trial.id]
        first, folders = job[0], [self._folder.trial(trial.id) for trial in job]
        try:
            if not (worker or first.group):
                self._processes[Attempt(folders[0], first.ranks, lease, self._pause_at)] = None
            else:
                self._processes[worker := worker or Worker(folders[0], lease)] = first.group
                worker.give(folders, self._pause_at)
        except OSError as error:
            if not worker:
                self._machine.take_back(lease)
            for trial in job:
                self._board.update(trial, Status("failed", note=f"Could not start: {error}"))
            return
        for trial, folder in zip(job, folders, strict=True):
            self._running[trial.id] = trial
            self._board.update(trial, folder.progress("running"))

    def _reap(self) -> bool:
        """Whether any trial or process has ended."""
        before = len(self._running), len(self._processes)
        for process in list(self._processes):
            for name, status in process.reap().items():
                trial = self._running.pop(name)
                if status is None:
                    self._waiting[name] = dataclasses.replace(trial, group=None)
                elif status.state == "queued":
                    self._waiting[name] = trial
                elif status.state == "running":
                    self._elsewhere.append(trial)
                self._board.update(trial, status or self._folder.trial(name).status())
            if process.is_over:
                del self._processes[process]
                self._machine.take_back(process.lease)
        return before != (len(self._running), len(self._processes))

    def _look(self) -> None:
        for trial in self._running.values():
            self._board.update(trial, self._folder.trial(trial.id).progress("running"))
        elsewhere, self._elsewhere = self._elsewhere, []
        for trial in elsewhere:
            folder = self._folder.trial(trial.id)
            status, pulse = folder.status(), self._pulses.setdefault(trial.id, Pulse(folder.lock_file))
            if status.state == "running" and pulse.has_stopped():
                status = folder.progress("failed", f"A stopped or stuck process holds {folder.lock_file}. End it.")
            else:
                self._sort(trial, status)
            self._board.update(trial, status)
        self._board.draw()

    def close(self) -> None:
        """End every process. Any that is training saves first."""
        for process in self._processes:
            if process.folders:
                process.stop()
            else:
                process.kill()
        if self._running:
            self._board.say("Stopping: the running trials are saving. Ctrl-C again kills them.")
            time.sleep(ECHO_SECONDS)
        heard = len(self._signals)
        while self._processes:
            if signal.SIGINT in self._signals[heard:]:
                for process in self._processes:
                    process.kill()
            time.sleep(_POLL_SECONDS / 5)
            self._reap()
