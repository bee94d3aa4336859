"""What a run and a standalone server both put in their folder as they go: rows, checkpoints and how it ended."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from accel_opt.experiment.checkpoints import Checkpoint, Checkpoints, SaveError, steps_of
from accel_opt.experiment.config import Config
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.rl.agents.agent import Placement
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.envs.watchdog import on_hang
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import State

logger = logging.getLogger("accel_opt")


class Snapshot(NamedTuple):
    """One member's share of a checkpoint. The parts may be made as they are written."""

    ranks: int
    time: dict[str, float]
    placement: Placement
    spaces: Spaces
    parts: Iterable[tuple[str, State]]


def notes_of(snapshot: Snapshot, config: Config) -> State:
    """What a run adds to a checkpoint's manifest."""
    notes = {"ranks": snapshot.ranks, "time": snapshot.time, "fingerprint": config.fingerprint()}
    return notes | {"placement": dataclasses.asdict(snapshot.placement), "spaces": snapshot.spaces.to_json()}


class Recorder:
    """Every member of ``group`` saves together, and its first keeps the log. ``into`` is by default the run's own."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        group: Group,
        snapshot: Callable[[], Snapshot],
        start: Checkpoint | None,
        into: Checkpoints | None = None,
    ) -> None:
        self._checkpoints = into or folder.checkpoints
        self._folder, self._config, self._group, self._snapshot = folder, config, group, snapshot
        self._leads, self._saved = group.size == 1 or group.number == 0, start.steps if start else None

    def log(self, row: Record, show: Callable[[Record], None]) -> None:
        row = self._folder.log(row)
        with contextlib.suppress(OSError):  # Output to a full disk or a closed pipe is no reason to lose the run.
            show(row)

    def save(self, steps: int) -> None:
        """Raises SaveError on every member if one cannot write."""
        if self._saved != steps:
            snapshot, keep = self._snapshot(), self._config.checkpoint.keep
            notes = notes_of(snapshot, self._config)
            self._checkpoints.save(steps, self._after_the_log(snapshot.parts), notes, self._group, keep)
            self._saved = steps

    def _after_the_log(self, parts: Iterable[tuple[str, State]]) -> Iterator[tuple[str, State]]:
        if self._leads:
            self._folder.flush_log()
        yield from parts

    def steps_to_save(self, steps: int) -> int:
        """The steps from here to the next checkpoint."""
        return self._config.checkpoint.every_steps - steps % self._config.checkpoint.every_steps

    def is_overdue(self, steps: int) -> bool:
        """Whether the checkpoint before the latest that was due is missing too."""
        every, paths = self._config.checkpoint.every_steps, self._checkpoints.paths()
        return periods_passed(steps_of(paths[-1]) if paths else 0, steps, every) > 1

    def save_if_due(self, before: int, steps: int, *, named: int | None = None) -> None:
        """``named`` is the checkpoint's own count of steps, if that is not the run's."""
        if periods_passed(before, steps, self._config.checkpoint.every_steps):
            self.try_to_save(steps if named is None else named)

    def try_to_save(self, steps: int) -> None:
        try:
            self.save(steps)
        except SaveError as error:  # Stopping would save nothing, and there may be room by the next time.
            if self._leads:
                logger.warning("%s The run goes on.", error)

    def conclude(self, summary: Record) -> None:
        try:
            self._folder.write_summary(summary)
        except OSError as error:
            raise SaveError(
                f"Cannot write the summary into {self._folder.path} ({error}). The last checkpoint is intact: "
                "make room, and the same command finishes the run."
            ) from None

    @contextlib.contextmanager
    def noting_failure(self, summarize: Callable[[str], Record]) -> Iterator[None]:
        """Any rank writes its own failure, as the job ends before rank 0 could hear of it."""

        def note(error: BaseException) -> None:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) and self._saved else "failed"
            with contextlib.suppress(OSError):
                self._folder.write_summary(summarize(status) | {"error": f"{type(error).__name__}: {error}"})

        try:
            with on_hang(note):
                yield
        except BaseException as error:
            note(error)
            raise
