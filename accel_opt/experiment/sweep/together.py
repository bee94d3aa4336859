"""Trains trials that share a program in this process: one after another on a CPU, and side by side on a GPU."""

import collections
import contextlib
import functools
import gc
import math
import resource
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from accel_opt.experiment import audience, display
from accel_opt.experiment.config import ConfigError, InUseError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.loop import Turns
from accel_opt.experiment.sharing import NotSharedError, SharedProgram
from accel_opt.experiment.stopping import INTERRUPTED
from accel_opt.experiment.sweep.folder import ALONE, TrialFolder
from accel_opt.experiment.training import Run
from accel_opt.rl import memory
from accel_opt.rl.drivers.device import size_of
from accel_opt.rl.drivers.lockstep import Lane
from accel_opt.sync import world

#: It gets None as a trial begins. Then it gets the status that `accel-opt train` would have ended with, or ALONE.
Report = Callable[[TrialFolder, int | None], None]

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
    """A trial's failure is its own. Once there are ``signals``, those under way save, and no other begins.

    ``turn_to`` is told whose work, and so whose output, follows.
    """

    def __init__(self, signals: list[int], report: Report, turn_to: Callable[[TrialFolder], None]) -> None:
        self._signals, self._report, self._turn_to, self._program = signals, report, turn_to, SharedProgram()

    def train(self, folders: Sequence[TrialFolder], pause_at: int | None = None) -> None:
        waiting = collections.deque(folders)
        while waiting and not self._signals:
            self._wave(waiting, pause_at)
            gc.collect()  # A run's objects form cycles, and its replay must not crowd out the next one's.

    def _wave(self, waiting: collections.deque[TrialFolder], pause_at: int | None) -> None:
        """As many as there is room for."""
        trials, room, several = list[_Trial](), 1, len(waiting) > 1
        while waiting and len(trials) < room and not self._signals:
            if trial := self._open(waiting.popleft(), pause_at, several=several):
                trials.append(trial)
                if len(trials) == 1 and isinstance(trial.run.driver, Lane):
                    room = self._room(trial.run.driver, 1 + len(waiting))
        lanes = [trial.run.driver for trial in trials if isinstance(trial.run.driver, Lane)]
        trials = list(filter(self._goes_on, trials))
        try:
            for _ in self._program.lockstep.turns(lanes) if lanes else ():
                trials = list(filter(self._goes_on, trials))
        except Exception as error:  # The call was that of them all.
            for trial in trials:
                with self._as(trial.folder):
                    trial.turns.throw(error)

    def _room(self, lane: Lane, wanted: int) -> int:
        """Waves of about equal size, so that the last needs no program of its own and is not nearly empty."""
        host = _USABLE * memory.usable_bytes()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = (files - _OTHER_FILES) / _FILES_PER_TRIAL, host / (_BYTES_PER_TRIAL + _COPIES * size_of(lane.state))
        budget = _USABLE * stats["bytes_limit"] if (stats := world().device.memory_stats()) else host
        most = self._program.lockstep.room_for(lane, int(max(1, min(wanted, *limits))), budget)
        return math.ceil(wanted / math.ceil(wanted / most))

    def _open(self, folder: TrialFolder, pause_at: int | None, *, several: bool) -> _Trial | None:
        self._report(folder, None)
        with self._as(folder):
            place = functools.partial(self._program.place, several=several)
            run = Run(load_config(folder.config_file), "trial", folder.path, place=place)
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
        """An error within ends that trial alone."""
        try:
            self._turn_to(folder)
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
