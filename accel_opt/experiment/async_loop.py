"""The loop of an async worker, which waits for no other until the end."""

import contextlib

from accel_opt.experiment.audience import Audience
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.init_from import SHARED
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.loop import Loop, Turns
from accel_opt.experiment.metrics import staleness_figures
from accel_opt.experiment.placing import Placed
from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.working import Worker, own_checkpoints
from accel_opt.rl.faults import DataError, UnfitError
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync import World
from accel_opt.sync.bulletin import Bulletin
from accel_opt.sync.flag import Flag


class AsyncLoop(Loop):
    """A ``standalone`` worker is a job by itself. The run's log is then its server's, and its own has its episodes."""

    def __init__(self, config: Config, world: World, placed: Placed, *, standalone: bool) -> None:
        if standalone:  # Its server evaluates.
            config = config.model_copy(update={"eval": config.eval.model_copy(update={"every_steps": None})})
        super().__init__(config, world, placed)
        self._standalone, self._stop_flag = standalone, Flag(world)
        self._times = Bulletin(world, len(ACTIVITIES))
        self._worker = Worker(self._driver, self._metrics)
        self.centre = self._worker.centre

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None, inherited: State) -> None:
        super().resume(folder, checkpoint, inherited)
        checkpoints, self._lock = own_checkpoints(folder, self._world.rank), folder.path / ".saving"
        own = checkpoints.latest()
        if own and own.manifest["fingerprint"] != self._config.fingerprint():
            raise ConfigError(f"{own.path} is from a run with another config. Choose another --out.")
        self._worker.restore(checkpoint.read("team") if checkpoint else inherited, own)
        checkpoints.go_back_to(self._driver.own_steps)
        self._own_recorder = Recorder(folder, self._config, self._group, self._worker.snapshot, own, checkpoints)
        if self._standalone:
            self._worker.report(0, {})
            self.steps = self.centre.steps

    def train(self, audience: Audience) -> Turns[DataError | None]:
        yield from ()  # A worker shares no call.
        driver, centre, config = self._driver, self.centre, self._config
        stopping, failure = self.steps >= config.total_steps, self._agent.objection(driver.state)
        self._start_clock()
        while not stopping:
            before, began = self.steps, self.clock.seconds
            try:
                chunk = driver.run(before, 1)
            except UnfitError as error:
                self._stop_flag.set()
                failure = error
                break
            failure = self._agent.objection(driver.state)
            self._worker.report(driver.steps_per_round, chunk.figures)
            if self._standalone:
                for row in self._rows(chunk, before, [centre.steps], began):
                    self.recorder.log(row | staleness_figures(self._agent.optimizer.staleness), audience.tell)
            elif self._world.rank == 0:
                failure = self._log_centre(before, audience, failure)
            self.steps = centre.steps
            saving = periods_passed(before, self.steps, config.checkpoint.every_steps)
            if self._wants_times() or saving:  # A run that goes on from a checkpoint keeps the times up to it.
                self._tell_times()
            if audience.wants_a_stop or failure:
                self._stop_flag.set()
            stopping = self._stop_flag.is_set() or self.steps >= config.total_steps
            if saving and not stopping:
                self._save_centre(before)
                self._own_recorder.save_if_due(before, self.steps, named=driver.own_steps)
            audience.give_way()
        self.clock.stop()
        return self._finish(audience, failure)

    def _log_centre(self, before: int, audience: Audience, failure: DataError | None) -> DataError | None:
        """Rank 0 evaluates by itself, while the others go on. The last row waits until they have all finished."""
        steps, config = self.centre.steps, self._config
        due = periods_passed(before, steps, config.log.every_steps) or self.evaluator.is_due(before, steps)
        if due and steps < config.total_steps:
            row = self.centre.take_row(self.clock.seconds)
            self.steps = row["steps"]
            if self.evaluator.is_due(before, self.steps) and self.steps < config.total_steps:
                figures, failure = self._evaluate(audience, self._group, failure)
                row |= figures
            self.recorder.log(row, audience.tell)
        return failure

    def _tell_times(self) -> None:
        self._times.tell(self.clock.own())
        if self._time_log:
            self._time_log.add(self.steps, self._times.read())

    def _save_centre(self, before: int) -> None:
        """It is rank 0's task. If that rank stands still, another steps in."""
        with contextlib.ExitStack() as stack:
            if self._world.rank and not self.recorder.is_overdue(self.steps):
                return
            if self._world.size > 1:
                with contextlib.suppress(OSError):  # The save then fails too, and says why.
                    if not (lock := try_lock(self._lock)):
                        return
                    stack.enter_context(lock)
            self.recorder.save_if_due(before, self.steps)

    def _finish(self, audience: Audience, failure: DataError | None) -> DataError | None:
        """Every rank ends with the same parameters and normalizers, and those are saved."""
        centre, world = self.centre, self._world
        self._worker.flush()
        world.barrier(name="the workers' last rounds")
        self._worker.report(0, {})
        self.steps, done = centre.steps, centre.steps >= self._config.total_steps
        self._gather_times()
        if done and not self._standalone and world.gather(centre.has_unlogged_steps, name="the last row")[0]:
            figures: Record = {}
            if self.evaluator.is_due(self.steps, self.steps):
                figures, failure = self._evaluate(audience, Group(world, world.rank), failure)
            if world.rank == 0:
                self.recorder.log(centre.take_row(self.clock.seconds) | figures, audience.tell)
        self._agent.commit(self._driver.state)
        self._agent.optimizer.close()
        if world.rank == 0:
            self.recorder.save(self.steps)
        world.barrier(name="the saving of the central state")  # A worker that cannot save ends the job.
        self._own_recorder.save(self._driver.own_steps)
        return failure

    def _common(self) -> State:
        """The centre has no variables that are not trained, so this worker's stand for all."""
        return self.centre.state() | nested(SHARED, inside(SHARED, self._agent.common_state(self._driver.state)))

    def _snapshot(self) -> Snapshot:
        return self.centre.snapshot(self._world.size, self.clock.mean_over(self._group), self._common())
