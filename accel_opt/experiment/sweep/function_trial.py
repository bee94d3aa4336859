"""The process, or each rank, of a trial that calls a user's own function."""

import contextlib
import inspect
import math
import operator
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt import _user_code
from accel_opt._atomic import write_atomically
from accel_opt.experiment.borrowing import working_folder_on_path
from accel_opt.experiment.config import InUseError
from accel_opt.experiment.locks import Heartbeat, try_lock
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.stopping import INTERRUPTED
from accel_opt.experiment.sweep.folder import TrialFolder
from accel_opt.sync import world


def _figures(given: object, who: str) -> Record:
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise TypeError(f"{who} a dict from names to numbers, such as {{'loss': 0.5}}, not {given!r:.200}.")
    figures = {}
    for name, value in given.items():
        number = np.asarray(value)
        if value is not None and (number.shape or number.dtype.kind not in "biuf"):
            raise TypeError(f"{who} one number for each name, and {name} is {value!r:.200}.")
        figures[name] = None if value is None else (int if number.dtype.kind in "iu" else float)(number)
    return figures


class _Log:
    """Every rank may call it, and rank 0's rows are kept."""

    def __init__(self, folder: TrialFolder, *, writes: bool) -> None:
        self._folder, self._writes, self._began = folder, writes, time.monotonic()
        self.steps: int | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def __call__(self, row: Mapping[str, Any]) -> None:
        """Add a row of figures. Its "steps" are by default one more than the last row's."""
        row = _figures(row, "log takes")
        steps = row.pop("steps", (self.steps or 0) + 1)
        if steps is None or not (math.isfinite(steps) and steps == int(steps) >= (self.steps or 0)):
            raise ValueError(f"A row's steps must be a whole number from {self.steps or 0} on, not {steps!r}.")
        if self._writes and self.steps is None:  # The function has begun anew, or gone back to where it last saved.
            kept = self._folder.rewind(int(steps) - 1)
            self._began -= kept[-1].get("seconds", 0) if kept else 0
        self.steps = int(steps)
        if self._writes:
            self._folder.log({"steps": self.steps, "seconds": round(self.seconds, 3)} | row)


def _load(name: str) -> Callable[..., object]:
    function = _user_code.find(name)
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError as error:
        raise ValueError(f"it must take (settings, folder, log): {error}") from None
    return function


def _conclude(folder: TrialFolder, status: str, log: _Log, returned: Record, error: BaseException | None) -> None:
    rows = folder.rows()
    figures = {name: value for row in rows for name, value in row.items() if name not in ("steps", "seconds")}
    steps = max(map(operator.itemgetter("steps"), rows), default=0)
    seconds, figures = max([log.seconds, *(row.get("seconds") or 0 for row in rows[-1:])]), figures | returned
    summary = {"status": status, "steps": steps, "ranks": world().size, "seconds": seconds}
    summary |= {"steps_per_second": steps / seconds, "eval_return_mean": figures.get("eval_return_mean")}
    folder.flush_log()
    folder.write_summary(
        summary | {"figures": figures} | ({"error": f"{type(error).__name__}: {error}"} if error else {})
    )


def _call(function: Callable[..., object], *arguments: object) -> object:
    """A request to stop raises KeyboardInterrupt in it, only once so that it can save; and here, if it catches that."""
    asked: list[int] = []

    def interrupt(number: int, _: object) -> None:
        asked.append(number)
        if len(asked) == 1:
            raise KeyboardInterrupt

    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        result = function(*arguments)
    except SystemExit as end:  # As a script's main may end.
        if end.args not in ((), (None,), (0,)):
            raise
        result = None
    if asked:
        raise KeyboardInterrupt
    return result


def main(folder: TrialFolder) -> int:
    config, ranks = folder.function(), world()
    assert config
    lock = None if ranks.rank else try_lock(folder.lock_file)
    if not ranks.gather(lock is not None, name="the trial's folder")[0]:
        return InUseError.STATUS
    if lock:
        Heartbeat(folder.lock_file)
        (folder.path / "metrics.jsonl").touch()
        write_atomically(folder.path / "config.yaml", folder.config_file.read_bytes())
        (folder.path / "summary.json").unlink(missing_ok=True)
    try:
        function = _load(config.function)
    except ValueError as error:
        sys.exit(f"Error: Cannot load {config.function!r} (function): {error}")
    ranks.barrier(name="the start of the trial")
    log = _Log(folder, writes=ranks.rank == 0)
    try:
        result = _call(function, config.given(), folder.path, log)
        returned = {} if result is None else _figures(result, f"{config.function} must return None, or")
        ranks.barrier(name="the end of the trial")
    except KeyboardInterrupt:
        if lock:
            _conclude(folder, "interrupted", log, {}, None)
        return INTERRUPTED
    except Exception as error:  # Any rank writes its own, as the job ends before rank 0 could hear of it.
        with contextlib.suppress(OSError):
            _conclude(folder, "failed", log, {}, error)
        raise
    if lock:
        _conclude(folder, "done", log, returned, None)
    return 0


if __name__ == "__main__":
    with working_folder_on_path():
        raise SystemExit(main(TrialFolder(Path(sys.argv[1]))))
