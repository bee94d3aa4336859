"""Trains trials that share a program in this process: one after another on a CPU, and side by side on a GPU."""

import collections
import contextlib
import gc
import math
import os
import resource
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from accel_opt.experiment import audience, display
from accel_opt.experiment.config import ConfigError, InUseError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.loop import Turns
from accel_opt.experiment.sharing import NotSharedError, SharedProgram
from accel_opt.experiment.sweep.folder import ALONE, INTERRUPTED, TrialFolder
from accel_opt.experiment.training import Run
from accel_opt.graph import cpu
from accel_opt.rl import memory
from accel_opt.rl.drivers.lockstep import Lane, size_of
from accel_opt.sync import world

#: It is told of each trial that has ended, with the status that `accel-opt train` would have ended with, or ALONE.
Report = Callable[[TrialFolder, int], None]

_USABLE = 0.8
# A trial holds its lock open, and with TensorBoard a file of that.
_FILES_PER_TRIAL, _OTHER_FILES = 2, 256
# On the host: what a run holds beside its arrays, and the copies of those while they are stacked and saved.
_BYTES_PER_TRIAL, _COPIES = 1 << 19, 3


class _Trial(NamedTuple):
    folder: TrialFolder
    run: Run
    turns: Turns[int]


class Together:
    """A trial's failure is its own. Once there are ``signals``, those under way save, and no other begins."""

    def __init__(self, signals: list[int], report: Report) -> None:
        self._signals, self._report, self._program = signals, report, SharedProgram()

    def train(
        self, folders: Sequence[TrialFolder], pause_at: int | None = None, *, side_by_side: bool | None = None
    ) -> None:
        waiting = collections.deque(folders)
        while waiting and not self._signals:
            self._wave(waiting, pause_at, side_by_side)
            gc.collect()  # A run's objects form cycles, and its replay must not crowd out the next one's.
            gc.freeze()  # What is left is the libraries' and the program's, and need not be looked at again.

    def _wave(self, waiting: collections.deque[TrialFolder], pause_at: int | None, side_by_side: bool | None) -> None:
        """As many as there is room for."""

        def in_lane() -> bool:  # Only once a run has chosen its device may JAX be asked for it.
            return several and (not cpu.in_use() if side_by_side is None else side_by_side)

        trials, room, several = list[_Trial](), 1, len(waiting) > 1
        while waiting and len(trials) < room and not self._signals:
            if trial := self._open(waiting.popleft(), pause_at, in_lane):
                trials.append(trial)
                if len(trials) == 1 and isinstance(trial.run.driver, Lane):
                    room = self._room(trial.run.driver, 1 + len(waiting))
        trials = list(filter(self._goes_on, trials))
        try:
            for _ in self._program.lockstep.turns([trial.run.driver for trial in trials]) if trials else ():  # type: ignore[misc]
                trials = list(filter(self._goes_on, trials))
        except Exception as error:  # The call was that of them all.
            for trial in trials:
                with self._as(trial.folder):
                    trial.turns.throw(error)

    def _room(self, lane: Lane, wanted: int) -> int:
        """Waves of about equal size, so that the last needs no program of its own and is not nearly empty."""
        host = _USABLE * memory.usable_bytes()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        limits = (files - _OTHER_FILES) / _FILES_PER_TRIAL, host / (_BYTES_PER_TRIAL + _COPIES * size_of(lane.state))
        budget = _USABLE * stats["bytes_limit"] if (stats := world().device.memory_stats()) else host
        most = self._program.lockstep.room_for(lane, int(max(1, min(wanted, *limits))), budget)
        return math.ceil(wanted / math.ceil(wanted / most))

    def _open(self, folder: TrialFolder, pause_at: int | None, in_lane: Callable[[], bool]) -> _Trial | None:
        def place(*arguments: object) -> object:
            return self._program.place(*arguments, in_lane=in_lane())  # type: ignore[arg-type]

        with self._as(folder):
            run = Run(load_config(folder.config_file), "trial", folder.path, place=place)  # type: ignore[arg-type]
            if not run.finished:
                return _Trial(folder, run, self._turns(run, pause_at))
            run.train()
            self._report(folder, 0)
        return None

    def _turns(self, run: Run, pause_at: int | None) -> Turns[int]:
        print(f"Training on {run.world.device.platform} with a shared program, from step {run.steps:,}")
        with display.progress(run.config.total_steps, False) as show:
            summary = yield from run.turns(self._signals, show, audience.pausing_at(pause_at))
        print(display.ending(summary))
        return 0 if summary["status"] == "done" else INTERRUPTED

    def _goes_on(self, trial: _Trial) -> bool:
        """Give it a turn."""
        with self._as(trial.folder):
            try:
                next(trial.turns)
                return True
            except StopIteration as end:
                self._report(trial.folder, end.value)
        return False

    @contextlib.contextmanager
    def _as(self, folder: TrialFolder) -> Iterator[None]:
        """What is printed within goes to that trial's log, and an error ends that trial alone."""
        try:
            _print_to(folder)
            yield
        except NotSharedError as error:
            _say(f"It needs a process of its own: {error}.")
            self._report(folder, ALONE)
        except Exception as error:
            _say(f"Error: {error}" if isinstance(error, ConfigError) else traceback.format_exc().rstrip())
            self._report(folder, error.STATUS if isinstance(error, InUseError) else 1)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, flush=True)


def _print_to(folder: TrialFolder) -> None:
    with folder.output_file.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
