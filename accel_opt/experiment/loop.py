"""The loop of a run: it asks a driver for chunks of rounds, and between them logs, evaluates, saves and stops."""

import abc
import itertools
import logging
import time
from collections.abc import Generator
from typing import TypeAlias, TypeVar

import numpy as np

from accel_opt.experiment import saving
from accel_opt.experiment.audience import Audience
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import Config
from accel_opt.experiment.evaluating import Evaluator
from accel_opt.experiment.metrics import Clock, Metrics
from accel_opt.experiment.placing import Placed
from accel_opt.experiment.rank_times import SlowRank, TimeLog
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.rl.drivers.driver import Chunk
from accel_opt.rl.faults import DataError, UnfitError
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import State
from accel_opt.sync import World

# The ranks' times are logged after the first rounds, and then once in so many seconds.
_TIMES_PERIOD = 5.0

_Result = TypeVar("_Result")
#: Work that yields whenever it must wait for the runs that share its compiled calls. A run by itself never does.
Turns: TypeAlias = Generator[None, None, _Result]

logger = logging.getLogger("accel_opt")


class Loop(abc.ABC):
    """``resume`` comes before ``train``."""

    recorder: Recorder
    evaluator: Evaluator

    def __init__(self, config: Config, world: World, placed: Placed) -> None:
        self._config, self._world, self._placement = config, world, placed.placement
        self._driver, self._agent, self._group = placed.driver, placed.driver.agent, placed.driver.agent.group
        self._metrics, self.clock = Metrics(self._group), Clock()
        #: The run's count of steps.
        self.steps = 0
        self._time_log: TimeLog | None = None
        self._times_due = 0.0

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None, inherited: State) -> None:
        """Without a checkpoint, the run begins with what it has ``inherited`` beside its parameters."""
        self._folder = folder
        self.recorder = Recorder(folder, self._config, self._group, self._snapshot, checkpoint)
        self.evaluator = Evaluator(self._config, self._agent, folder, self._placement)
        if checkpoint:
            self.steps, self.clock = checkpoint.steps, Clock(checkpoint.manifest["time"])

    @abc.abstractmethod
    def train(self, audience: Audience) -> Turns[DataError | None]:
        """Until the run is complete or its ``audience`` stops it; then save. Returns the fault in the data, if any."""

    @abc.abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @abc.abstractmethod
    def _common(self) -> State:
        """The policy as it stands, as in a checkpoint's common part."""

    def _evaluate(self, audience: Audience, group: Group, failure: DataError | None) -> tuple[Record, DataError | None]:
        """Collective. What the row gains, which is nothing if the run must stop; and the failure, old or new."""
        with self.clock.paused():
            try:
                stopped = audience.interrupts if failure is None else lambda: True
                return self.evaluator.evaluate(self.steps, self._common(), group, stopped), failure
            except DataError as error:
                return {}, error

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
        """One for each round that ends a period of the log or of evaluation. A chunk's rounds count as equally long."""
        total, period, took = self._config.total_steps, self._config.log.every_steps, self.clock.seconds - began
        pairs = enumerate(itertools.pairwise([before, *steps]))
        lasts = [n for n, (earlier, now) in pairs if periods_passed(earlier, now, period)]
        if steps[-1] >= total or self.evaluator.is_due(before, steps[-1]):  # A chunk ends there.
            lasts = sorted({*lasts, len(steps) - 1})
        return [
            {"steps": steps[n], "seconds": round(began + took * (n + 1) / len(steps), 3)}
            | {"updates": int(chunk.updates[n]), "skipped_updates": int(chunk.skipped[n])}
            | means
            for n, means in zip(lasts, self._metrics.take_rows(chunk.figures, lasts), strict=True)
        ]


class SyncLoop(Loop):
    """That of a lone process, or of ranks that step together."""

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None, inherited: State) -> None:
        super().resume(folder, checkpoint, inherited)
        own = saving.restore(self._driver, self._metrics, checkpoint, inherited)
        lost = [env for part in self._group.gather(own, "the resumption") for env in part]
        if lost and self._world.rank == 0:
            logger.warning(
                "Environments %s did not come back the same from their seeds and actions within env.resume_seconds, "
                "and begin new episodes. The run goes on, but will differ from an uninterrupted one.",
                lost,
            )

    def train(self, audience: Audience) -> Turns[DataError | None]:
        driver, total = self._driver, self._config.total_steps
        stopping, pace = self.steps >= total, 1
        failure = self._agent.objection(driver.state)
        calls_back = self._group.gather(audience.callback is not None, "the start of training")[0]
        if self.evaluator.is_owed(self.steps - driver.steps_per_round, self.steps, self._group):
            figures, failure = self._evaluate(audience, self._group, failure)
            stopping = not figures
            if figures and self._world.rank == 0:
                self._folder.amend(self.steps, figures)
        self._start_clock()
        while not stopping:
            before, began = self.steps, self.clock.seconds
            ahead = min(total - before, self.recorder.steps_to_save(before), self.evaluator.steps_to_next(before))
            if calls_back:  # It sees each row as soon as that is made, and stops the run just there.
                ahead = min(ahead, self._config.log.every_steps - before % self._config.log.every_steps)
            try:
                chunk = yield from self._chunk(min(pace, -(-ahead // driver.steps_per_round)))
            except UnfitError as error:  # The whole group has it.
                failure = error
                break
            failure = self._agent.objection(driver.state)
            wishes = [bool(audience.wants_a_stop or failure), driver.pace(), self._wants_times()]
            asks, paces, wants_times = zip(*self._group.gather(wishes, "the end of a chunk"), strict=True)
            steps = (before + driver.steps_per_round * np.arange(1, len(chunk.updates) + 1)).tolist()
            self.steps, pace = steps[-1], min(paces)
            stopping = any(asks) or self.steps >= total
            rows = self._rows(chunk, before, steps, began)
            if self.evaluator.is_due(before, self.steps):
                figures, failure = self._evaluate(audience, self._group, failure)
                rows[-1] |= figures
                stopping = stopping or not figures
            if self._world.rank == 0:
                for row in rows:
                    self.recorder.log(row, audience.tell)
            if calls_back and rows:
                stopping = any(self._group.gather(stopping or audience.wants_a_stop, "the callback"))
            if wants_times[0]:
                self._gather_times()
            if not stopping:
                self.recorder.save_if_due(before, self.steps)
                audience.give_way()
        self.clock.stop()
        self._gather_times()
        self._agent.commit(driver.state)
        if self.steps or not failure:
            self.recorder.save(self.steps)
        return failure

    def _chunk(self, rounds: int) -> Turns[Chunk]:
        if not self._driver.announce(self.steps, rounds):
            return self._driver.run(self.steps, rounds)
        with self.clock.paused():
            yield
        chunk = self._driver.run(self.steps, rounds)
        self.clock.add("compiled", chunk.shared_seconds)
        return chunk

    def _common(self) -> State:
        return self._agent.common_state(self._driver.state)

    def _snapshot(self) -> Snapshot:
        spent = self.clock.mean_of(self._gather_times())  # A run that goes on from here keeps the times up to here.
        common, own = self._driver.common_state(), saving.own_parts(self._driver, self._metrics)
        parts = itertools.chain([] if self._world.rank else [("team", common)], own)
        return Snapshot(self._world.size, spent, self._placement, self._agent.spaces, parts)
