"""The loop of a run: it asks a driver for chunks of rounds, and between them logs, saves and stops."""

import abc
import itertools
import logging
import time
from collections.abc import Callable

import numpy as np

from accel_opt.experiment import saving
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import Config
from accel_opt.experiment.metrics import Clock, Metrics
from accel_opt.experiment.placing import Placed
from accel_opt.experiment.rank_times import SlowRank, TimeLog
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.rl.drivers.driver import Chunk
from accel_opt.rl.faults import DataError, UnfitError
from accel_opt.rl.periods import periods_passed
from accel_opt.sync import World

# The ranks' times are logged after the first rounds, and then once in so many seconds.
_TIMES_PERIOD = 5.0

logger = logging.getLogger("accel_opt")


class Loop(abc.ABC):
    """``resume`` comes before ``train``."""

    recorder: Recorder

    def __init__(self, config: Config, world: World, placed: Placed) -> None:
        self._config, self._world, self._placement = config, world, placed.placement
        self._driver, self._agent, self._group = placed.driver, placed.driver.agent, placed.driver.agent.group
        self._metrics, self.clock = Metrics(self._group), Clock()
        #: The run's count of steps.
        self.steps = 0
        self._time_log: TimeLog | None = None
        self._times_due = 0.0

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self._folder = folder
        self.recorder = Recorder(folder, self._config, self._group, self._snapshot, checkpoint)
        if checkpoint:
            self.steps, self.clock = checkpoint.steps, Clock(checkpoint.manifest["time"])

    @abc.abstractmethod
    def train(self, stop: list[int], on_row: Callable[[Record], None]) -> DataError | None:
        """Until the run is complete or ``stop`` has an entry; then save. Returns the fault in the data, if any."""

    @abc.abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def slow_rank(self) -> SlowRank | None:
        """Over the whole run, once it has trained. Only rank 0 knows, and names it unless it has done so."""
        if not self._time_log:
            return None
        self._time_log.name(slow := self._time_log.times.slow_rank)
        return slow

    def _start_clock(self) -> None:
        if self._world.rank == 0:
            self._time_log = TimeLog(self._folder.path, self.steps, self._world.size)
        self.clock.start()

    def _wants_times(self) -> bool:
        """True once in a period."""
        if due := time.monotonic() >= self._times_due:
            self._times_due = time.monotonic() + _TIMES_PERIOD
        return due

    def _gather_times(self) -> np.ndarray:
        """Collective, over all ranks. Logs their own seconds by activity, and returns them."""
        seconds = np.array(self._world.gather(self.clock.own(), name="the ranks' times"))
        if self._time_log:
            self._time_log.add(self.steps, seconds)
        return seconds

    def _rows(self, chunk: Chunk, before: int, steps: list[int], began: float) -> list[Record]:
        """One for each round that ends a period of the log. Within a chunk, every round is taken to be as long."""
        total, period, took = self._config.total_steps, self._config.log.every_steps, self.clock.seconds - began
        pairs = enumerate(itertools.pairwise([before, *steps]))
        lasts = [n for n, (earlier, now) in pairs if now >= total or periods_passed(earlier, now, period)]
        return [
            {"steps": steps[n], "seconds": round(began + took * (n + 1) / len(steps), 3)}
            | {"updates": int(chunk.updates[n]), "skipped_updates": int(chunk.skipped[n])}
            | means
            for n, means in zip(lasts, self._metrics.take_rows(chunk.figures, lasts), strict=True)
        ]


class SyncLoop(Loop):
    """That of a lone process, or of ranks that step together."""

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        super().resume(folder, checkpoint)
        own = saving.restore(self._driver, self._metrics, checkpoint)
        lost = [env for part in self._group.gather(own, "the resumption") for env in part]
        if lost and self._world.rank == 0:
            logger.warning(
                "Environments %s did not come back the same from their seeds and actions within env.resume_seconds, "
                "and begin new episodes. The run goes on, but will differ from an uninterrupted one.",
                lost,
            )

    def train(self, stop: list[int], on_row: Callable[[Record], None]) -> DataError | None:
        driver, total = self._driver, self._config.total_steps
        stopping, pace = self.steps >= total, 1
        failure = self._agent.objection(driver.state)
        self._start_clock()
        while not stopping:
            before, began = self.steps, self.clock.seconds
            ahead = min(total - before, self.recorder.steps_to_save(before))
            try:
                chunk = driver.run(before, min(pace, -(-ahead // driver.steps_per_round)))
            except UnfitError as error:  # The whole group has it.
                failure = error
                break
            failure = self._agent.objection(driver.state)
            wishes = [bool(stop or failure), driver.pace(), self._wants_times()]
            asks, paces, wants_times = zip(*self._group.gather(wishes, "the end of a chunk"), strict=True)
            steps = (before + driver.steps_per_round * np.arange(1, len(chunk.updates) + 1)).tolist()
            self.steps, pace = steps[-1], min(paces)
            stopping = any(asks) or self.steps >= total
            rows = self._rows(chunk, before, steps, began)
            if self._world.rank == 0:
                for row in rows:
                    self.recorder.log(row, on_row)
            if wants_times[0]:
                self._gather_times()
            if not stopping:
                self.recorder.save_if_due(before, self.steps)
        self.clock.stop()
        self._gather_times()
        self._agent.commit(driver.state)
        if self.steps or not failure:
            self.recorder.save(self.steps)
        return failure

    def _snapshot(self) -> Snapshot:
        spent = self.clock.mean_of(self._gather_times())  # A run that goes on from here keeps the times up to here.
        common, own = self._agent.common_state(self._driver.state), saving.own_parts(self._driver, self._metrics)
        parts = itertools.chain([] if self._world.rank else [("team", common)], own)
        return Snapshot(self._world.size, spent, self._placement, parts)
