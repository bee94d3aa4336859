"""The run loop: it asks a driver for chunks of rounds, and between them logs, saves and stops."""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt.experiment import saving
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.compile_cache import use_compile_cache
from accel_opt.experiment.config import Config, ConfigError, InUseError, setting_up
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.metrics import Clock, Metrics, staleness_figures
from accel_opt.experiment.placing import place
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import greedy_scores, params_sha256, summarize
from accel_opt.experiment.working import Worker, claim_folder, own_checkpoints
from accel_opt.optim.strategies import Async, Single
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.drivers.driver import Chunk
from accel_opt.rl.faults import DataError, UnfitError, raise_together
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import State
from accel_opt.sync import world
from accel_opt.sync.flag import Flag

logger = logging.getLogger("accel_opt")


class Run:
    """One rank's part in a training run, or with ``connect`` that of a standalone worker.

    Making one goes on from the folder's latest checkpoint. Whatever is wrong with the config shows before anything
    in the folder changes.

    Attributes:
        finished: The summary, if the folder holds this run complete. There is then no agent.
        why_on_host: Why `env.on_device: auto` has not taken the device, if it has not.
    """

    def __init__(
        self, config: Config, name: str, out: Path | None = None, connect: str | None = None, keys: Path | None = None
    ) -> None:
        self.config, self.world, self.steps = config, world(), 0
        self._standalone, self._clock = connect is not None, Clock()
        self.folder = RunFolder(Path())
        self.finished: Record | None = None
        self._worker: Worker | None = None
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(lambda: self.folder.release())
            with setting_up():
                strategy = self._strategy(connect, keys)
                if self._standalone:
                    self._join(strategy, out, name)
                else:
                    self._open(strategy, out, name)
            self._cleanup = self._cleanup.pop_all()

    def _strategy(self, connect: str | None, keys: Path | None) -> Strategy:
        size = self.world.size
        if connect and size > 1:
            raise ConfigError("Start workers with --connect outside mpirun, which would end them all when one dies.")
        if keys and not connect:
            raise ConfigError("--keys goes with --connect. A job's own server makes its keys itself.")
        if fault := self.config.fault_on(size, served=connect is not None):
            raise ConfigError(fault)
        if connect or self.config.strategy == "async":
            return self.config.async_strategy(connect, keys)
        return self.config.sync_strategy(size) or Single()

    def _on_rank_0(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Its result, or its error, on every rank."""
        result = problem = None
        try:
            with setting_up():
                result = None if self.world.rank else function(*arguments)
        except ConfigError as error:
            problem = str(error), isinstance(error, InUseError)
        result, problem = self.world.gather([result, problem], name="the run's folder")[0]
        if problem:
            raise (InUseError if problem[1] else ConfigError)(problem[0])
        return result

    def _claim(self, out: Path | None, name: str) -> list[Any]:
        self.folder = folder = RunFolder.claim(out, name, self.config)
        finished = folder.finished(self.config)
        latest = None if finished else folder.latest_checkpoint(self.config)
        return [str(folder.path), finished, [str(latest.path), latest.manifest] if latest else None]

    def _open(self, strategy: Strategy, out: Path | None, name: str) -> None:
        """The folder knows where the run stands."""
        path, self.finished, latest = self._on_rank_0(self._claim, out, name)
        if self.world.rank:
            self.folder = RunFolder(Path(path))
        if self.finished:
            return
        checkpoint = Checkpoint(Path(latest[0]), latest[1]) if latest else None
        self._set_up(strategy, checkpoint)
        self._recorder = Recorder(self.folder, self.config, self.group, self._snapshot, checkpoint)
        if checkpoint:
            self.steps, self._clock = checkpoint.steps, Clock(checkpoint.manifest["time"])
        if self._worker:
            self._restore_worker(self._worker, checkpoint.read("team") if checkpoint else {})
            self._on_rank_0(self._worker.centre.begin, checkpoint)
        else:
            self._restore(checkpoint)
            self.agent.optimizer.tally(0 if self.world.rank else self.steps)
        self._on_rank_0(self.folder.begin, self.config, self.steps)

    def _join(self, strategy: Strategy, out: Path | None, name: str) -> None:
        """A standalone worker's server knows where the run stands, and which run it is."""
        self._set_up(strategy, None)
        self._cleanup.callback(self.agent.optimizer.close)
        worker = self._worker
        assert worker
        worker.centre.refresh()
        self.folder = claim_folder(out, f"{name}-worker", self.config, worker.centre)
        self._recorder = Recorder(self.folder, self.config, self.group, self._snapshot, None)
        self._restore_worker(worker, {})
        worker.report(0, {})
        self.steps = worker.centre.steps
        self.folder.begin(self.config, self.steps)

    def _set_up(self, strategy: Strategy, checkpoint: Checkpoint | None) -> None:
        config, asynchronous = self.config, isinstance(strategy, Async)
        # A standalone worker needs its seeds before the server can number it.
        number = secrets.randbits(40) if self._standalone else self.world.rank
        self.group = Group(None if asynchronous else self.world, number)
        use_compile_cache()
        strategy._prepare(self.world)  # A mesh must form before JAX starts.
        self.world.use_device(config.device)
        placed = place(config, strategy, self.group, checkpoint, self._cleanup)
        self.driver, self.agent, self.why_on_host = placed.driver, placed.driver.agent, placed.why_on_host
        self._placement, self._metrics, self._stop_flag = placed.placement, Metrics(self.group), Flag(self.world)
        if asynchronous:
            self._worker = Worker(self.driver, self._metrics)

    def _restore_worker(self, worker: Worker, common: State) -> None:
        checkpoints = own_checkpoints(self.folder, self.world.rank)
        own = checkpoints.latest()
        if own and own.manifest["fingerprint"] != self.config.fingerprint():
            raise ConfigError(f"{own.path} is from a run with another config. Choose another --out.")
        worker.restore(common, own)
        checkpoints.go_back_to(self.driver.own_steps)
        self._own_recorder = Recorder(self.folder, self.config, self.group, worker.snapshot, own, checkpoints)

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        own = saving.restore(self.driver, self._metrics, checkpoint)
        lost = [env for part in self.group.gather(own, "the resumption") for env in part]
        if lost and self.world.rank == 0:
            logger.warning(
                "Environments %s did not come back the same from their seeds and actions, and begin new episodes. "
                "The run goes on, but will differ from an uninterrupted one.",
                lost,
            )

    def train(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Train, evaluate, and return the summary. On rank 0, ``on_row`` gets each row of the log."""
        with self._cleanup:
            if self.finished:
                return self.finished
            with self._recorder.noting_failure(self._unfinished):
                return self._train(on_row)

    def _unfinished(self, status: str) -> Record:
        return summarize(status, self.steps, self.world.size, self._clock.seconds, on_device=self._placement.on_device)

    def _train(self, on_row: Callable[[Record], None]) -> Record:
        optimizer = self.agent.optimizer
        with stop_requests() as stop, optimizer:
            if self._worker:
                failure = self._work(self._worker, stop, on_row)
                self._finish_work(self._worker, on_row)
            else:
                failure = self._loop(stop, on_row)
                self.agent.commit(self.driver.state)
                if self.steps or not failure:
                    self._recorder.save(self.steps)
            optimizer.close()
            raise_together(Group(self.world, self.world.rank), failure, "the end of training")
            summary = self._conclude(stop)
            if self.world.rank == 0:
                self._recorder.conclude(summary)
            self.world.barrier(name="the end of the run")
        return summary

    def _loop(self, stop: list[int], on_row: Callable[[Record], None]) -> DataError | None:
        """Returns what ended this rank's training, if its data did."""
        driver, total = self.driver, self.config.total_steps
        stopping, pace = self.steps >= total, 1
        failure = self.agent.objection(driver.state)
        self._clock.start()
        while not stopping:
            before, began = self.steps, self._clock.seconds
            ahead = min(total - before, self._recorder.steps_to_save(before))
            try:
                chunk = driver.run(before, min(pace, -(-ahead // driver.steps_per_round)))
            except UnfitError as error:  # The whole group has it.
                failure = error
                break
            failure = self.agent.objection(driver.state)
            steps, asked, pace = self._agree(len(chunk.updates), asked=bool(stop or failure))
            self.steps = int(steps[-1])
            stopping = asked or self.steps >= total
            self._log(chunk, before, steps, began, on_row)
            if not stopping:
                self._recorder.save_if_due(before, self.steps)
        self._clock.stop()
        return failure

    def _agree(self, rounds: int, *, asked: bool) -> tuple[np.ndarray, bool, int]:
        """After a chunk: the run's steps after each round, whether to stop, and the most rounds for the next."""
        driver = self.driver
        asks, paces = zip(*self.group.gather([asked, driver.pace()], "the end of a chunk"), strict=True)
        return self.steps + driver.steps_per_round * np.arange(1, rounds + 1), any(asks), min(paces)

    def _work(self, worker: Worker, stop: list[int], on_row: Callable[[Record], None]) -> DataError | None:
        """The loop of an async worker, which waits for no other."""
        driver, centre, config = self.driver, worker.centre, self.config
        stopping, failure = self.steps >= config.total_steps, self.agent.objection(driver.state)
        self._clock.start()
        while not stopping:
            before, began = self.steps, self._clock.seconds
            try:
                chunk = driver.run(before, 1)
            except UnfitError as error:
                self._stop_flag.set()
                failure = error
                break
            failure = self.agent.objection(driver.state)
            worker.report(driver.steps_per_round, chunk.figures)
            if self._standalone:  # The run's log is its server's. This one has its own episodes.
                self._log(chunk, before, np.array([centre.steps]), began, on_row)
            elif self.world.rank == 0 and periods_passed(before, centre.steps, config.log.every_steps):
                self._recorder.log(centre.take_row(self._clock.seconds), on_row)
            self.steps = centre.steps
            if stop or failure:  # A standalone worker is a job by itself, and the others go on without it.
                self._stop_flag.set()
            stopping = self._stop_flag.is_set() or self.steps >= config.total_steps
            if not stopping and periods_passed(before, self.steps, config.checkpoint.every_steps):
                self._save_centre(before)
                self._own_recorder.save_if_due(before, self.steps, named=driver.own_steps)
        self._clock.stop()
        return failure

    def _save_centre(self, before: int) -> None:
        """It is rank 0's task. If that rank stands still, another steps in."""
        with contextlib.ExitStack() as stack:
            if self.world.rank and not self._recorder.is_overdue(self.steps):
                return
            if self.world.size > 1:
                with contextlib.suppress(OSError):  # The save then fails too, and says why.
                    if not (lock := try_lock(self.folder.path / ".saving")):
                        return
                    stack.enter_context(lock)
            self._recorder.save_if_due(before, self.steps)

    def _finish_work(self, worker: Worker, on_row: Callable[[Record], None]) -> None:
        """Every rank ends with the same parameters and normalizers, and those are saved."""
        worker.flush()
        self.world.barrier(name="the workers' last rounds")
        worker.report(0, {})
        self.steps, done = worker.centre.steps, worker.centre.steps >= self.config.total_steps
        if done and self.world.rank == 0 and not self._standalone and worker.centre.has_unlogged_steps:
            self._recorder.log(worker.centre.take_row(self._clock.seconds), on_row)
        self.agent.commit(self.driver.state)
        self.agent.optimizer.close()
        if self.world.rank == 0:
            self._recorder.save(self.steps)
        self.world.barrier(name="the saving of the central state")  # A worker that cannot save ends the job.
        self._own_recorder.save(self.driver.own_steps)

    def _log(
        self, chunk: Chunk, before: int, steps: np.ndarray, began: float, on_row: Callable[[Record], None]
    ) -> None:
        """A row for each round that ends a period. Within a chunk, every round is taken to be as long."""
        counts, took, logged = [before, *steps.tolist()], self._clock.seconds - began, 0
        for done, (earlier, now) in enumerate(itertools.pairwise(counts), 1):
            if now < self.config.total_steps and not periods_passed(earlier, now, self.config.log.every_steps):
                continue
            self._metrics.add(chunk.figures, slice(logged, logged := done))
            row = {"steps": now, "seconds": round(began + took * done / len(steps), 3)}
            row |= {"updates": int(chunk.updates[done - 1]), "skipped_updates": int(chunk.skipped[done - 1])}
            if self._worker:
                row |= staleness_figures(self.agent.optimizer.staleness)
            row |= self._metrics.take_row()
            if self.world.rank == 0:
                self._recorder.log(row, on_row)
        self._metrics.add(chunk.figures, slice(logged, None))

    def _snapshot(self) -> Snapshot:
        if self._worker:
            return self._worker.centre.snapshot(self.world.size, self._clock.mean_over(self.group))
        common, own = self.agent.common_state(self.driver.state), saving.own_parts(self.driver, self._metrics)
        parts = itertools.chain([] if self.world.rank else [("team", common)], own)
        return Snapshot(self.world.size, self._clock.mean_over(self.group), self._placement, parts)

    def _conclude(self, stop: list[int]) -> Record:
        digest = params_sha256(param.get_value() for param in self.agent.network.get_params())
        self.world.require_same(digest, name="the final parameters")
        everyone, scores = Group(self.world, self.world.rank), None
        if self.steps >= self.config.total_steps:
            scores = greedy_scores(self.agent, self.config, everyone, lambda: bool(stop))
        time = self._clock.mean_over(everyone)
        status, on_device = "done" if scores else "interrupted", self._placement.on_device
        summary = summarize(status, self.steps, everyone.size, sum(time.values()), digest, on_device=on_device)
        return summary | {"time": time} | (scores or {})
