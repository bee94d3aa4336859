"""Runs a sweep's trials on this machine, as many at a time as its cores and GPUs allow."""

import signal
import time

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.locks import Pulse
from accel_opt.experiment.stopping import ECHO_SECONDS
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import Status, SweepFolder
from accel_opt.experiment.sweep.packing import Machine
from accel_opt.experiment.sweep.plan import Plan, Trial
from accel_opt.experiment.sweep.process import Attempt, find_mpirun

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1.0


def check_machine(plan: Plan, machine: Machine) -> None:
    if any(trial.ranks > 1 for trial in plan.trials):
        find_mpirun()
    if not machine.gpus and any(trial.config.device == "gpu" for trial in plan.trials):
        raise ConfigError(
            "device is gpu, but JAX has none here. Install the extra `cuda` and check CUDA_VISIBLE_DEVICES, "
            "set device to cpu, or use --slurm."
        )


class LocalRunner:
    """Gives one attempt to each trial that is not done."""

    def __init__(self, plan: Plan, folder: SweepFolder, board: Board, machine: Machine) -> None:
        self._plan, self._folder, self._board, self._machine = plan, folder, board, machine
        self._waiting: list[Trial] = []
        self._attempts: dict[str, tuple[Trial, Attempt]] = {}
        # Trials that another process holds, such as those of a killed sweep that are still saving.
        self._elsewhere: list[Trial] = []
        self._pulses: dict[str, Pulse] = {}

    def run(self, signals: list[int]) -> None:
        for trial in self._plan.trials:
            self._sort(trial, self._board.statuses[trial.id])
        looked, tried = 0.0, None
        try:
            while not signals and (self._waiting or self._attempts or self._elsewhere):
                if tried != (len(self._waiting), len(self._attempts)):  # Else no more would fit than last time.
                    self._start_what_fits()
                    tried = len(self._waiting), len(self._attempts)
                if time.monotonic() - looked > _LOOK_SECONDS:
                    looked = time.monotonic()
                    self._look()
                time.sleep(_POLL_SECONDS)
                self._reap()
        finally:
            self._wind_down(signals)

    def _sort(self, trial: Trial, status: Status) -> None:
        if status.state == "running":
            self._elsewhere.append(trial)
        elif status.state != "done":
            self._waiting.append(trial)

    def _start_what_fits(self) -> None:
        """A small trial may pass a large one that does not fit. The list only shrinks, so none waits for ever."""
        refused = set()
        for trial in list(self._waiting):
            if self._machine.full:
                return
            need = self._plan.cores(trial), 0 if trial.config.device == "cpu" else trial.gpus
            if need in refused or not (lease := self._machine.lend(*need, len(self._waiting) + len(self._attempts))):
                refused.add(need)
                continue
            self._waiting.remove(trial)
            folder = self._folder.trial(trial.id)
            try:
                self._attempts[trial.id] = trial, Attempt(folder, trial.ranks, lease)
            except OSError as error:
                self._machine.take_back(lease)
                self._board.update(trial, Status("failed", note=f"Could not start: {error}"))
            else:
                self._board.update(trial, folder.progress("running"))

    def _reap(self) -> None:
        for trial, attempt in list(self._attempts.values()):
            if status := attempt.outcome():
                del self._attempts[trial.id]
                self._machine.take_back(attempt.lease)
                self._board.update(trial, status)
                if status.state == "running":
                    self._elsewhere.append(trial)

    def _look(self) -> None:
        for trial, attempt in self._attempts.values():
            self._board.update(trial, attempt.folder.progress("running"))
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

    def _wind_down(self, signals: list[int]) -> None:
        if not self._attempts:
            return
        for _, attempt in self._attempts.values():
            attempt.stop()
        self._board.say("Stopping: the running trials are saving. Ctrl-C again kills them.")
        time.sleep(ECHO_SECONDS)
        heard = len(signals)
        while self._attempts:
            if signal.SIGINT in signals[heard:]:
                for _, attempt in self._attempts.values():
                    attempt.kill()
            time.sleep(_POLL_SECONDS)
            self._reap()
