"""A run from start to end: it claims a folder, places the agent, has a loop train it, and scores the result."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from accel_opt.experiment import init_from
from accel_opt.experiment.async_loop import AsyncLoop
from accel_opt.experiment.audience import Audience, Callback
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.compile_cache import use_compile_cache
from accel_opt.experiment.config import Config, ConfigError, InUseError, setting_up
from accel_opt.experiment.evaluating import best_figures
from accel_opt.experiment.loop import Loop, SyncLoop, Turns
from accel_opt.experiment.placing import Placed, place
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import params_sha256, summarize
from accel_opt.experiment.working import claim_folder
from accel_opt.optim.strategies import Async
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents import Agent
from accel_opt.rl.faults import raise_together
from accel_opt.rl.group import Group
from accel_opt.rl.state import State
from accel_opt.sync import RankError, world


class Run:
    """One rank's part in a training run, or with ``connect`` that of a standalone worker.

    Making one goes on from the folder's latest checkpoint. Whatever is wrong with the config shows before anything
    in the folder changes. With ``absolute``, the working folder may change while it trains. ``place`` makes its
    agent and its driver.

    Attributes:
        finished: The summary, if the folder holds this run complete. There is then no agent.
        why_on_host: Why `env.on_device: auto` has not taken the device, if it has not.
        signals: Once it has trained, those that any rank has had.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        out: Path | None = None,
        connect: str | None = None,
        keys: Path | None = None,
        *,
        absolute: bool = False,
        place: Callable[..., Placed] = place,
    ) -> None:
        self._place = place
        self.world, self._standalone, self._absolute = world(), connect is not None, absolute
        self.config = RunFolder.as_begun(out, f"{name}-worker" if self._standalone else name, config)
        self.folder = RunFolder(Path())
        self.finished: Record | None = None
        self.signals: list[int] = []
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(lambda: self.folder.release())
            with setting_up():
                strategy = self._strategy(connect, keys)
                if self._standalone:
                    self._join(strategy, out, name)
                else:
                    self._open(strategy, out, name)
            self._cleanup = self._cleanup.pop_all()

    @property
    def steps(self) -> int:
        return self.finished["steps"] if self.finished else self._loop.steps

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
        return self.config.sync_strategy(size)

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
        self.folder = folder = RunFolder.claim(out, name, self.config, absolute=self._absolute)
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
        source = None if checkpoint else self.config.init_from
        if given := source:  # That run may be going on, and all ranks must take the same of its checkpoints.
            source = self._on_rank_0(lambda: str(init_from.open_source(given).checkpoint.path))
        inherited: State = {}

        def prepare(agent: Agent) -> None:
            inherited.update(init_from.take_over(source, agent) if source else {})

        self._set_up(strategy, checkpoint, prepare)
        self._loop.resume(self.folder, checkpoint, inherited)
        if isinstance(self._loop, AsyncLoop):
            self._on_rank_0(self._loop.centre.begin, checkpoint, inherited)
        self._on_rank_0(self.folder.begin, self.config, self.steps)
        if source and isinstance(self._loop, AsyncLoop):  # From here on, the run does without its source.
            self._on_rank_0(self._loop.recorder.try_to_save, 0)
        elif source:
            self._loop.recorder.try_to_save(0)

    def _join(self, strategy: Strategy, out: Path | None, name: str) -> None:
        """A standalone worker's server knows where the run stands, and which run it is."""
        self._set_up(strategy, None, lambda agent: None)
        self._cleanup.callback(self.agent.optimizer.close)
        assert isinstance(self._loop, AsyncLoop)
        self._loop.centre.refresh()
        self.folder = claim_folder(out, f"{name}-worker", self.config, self._loop.centre)
        self._loop.resume(self.folder, None, {})
        self.folder.begin(self.config, self.steps)

    def _set_up(self, strategy: Strategy, checkpoint: Checkpoint | None, prepare: Callable[[Agent], None]) -> None:
        config, asynchronous = self.config, isinstance(strategy, Async)
        # A standalone worker needs its seeds before the server can number it.
        number = secrets.randbits(40) if self._standalone else self.world.rank
        self.group = Group(None if asynchronous else self.world, number)
        use_compile_cache()
        strategy._prepare(self.world)  # A mesh must form before JAX starts.
        self.world.use_device(config.device)
        placed = self._place(config, strategy, self.group, checkpoint, self._cleanup, prepare)
        self.driver, self.agent, self.why_on_host = placed.driver, placed.driver.agent, placed.why_on_host
        self._cleanup.callback(self.driver.close)
        self._cleanup.push(self.agent.learners)
        self._on_device = placed.placement.on_device
        self._loop: Loop
        if asynchronous:
            self._loop = AsyncLoop(config, self.world, placed, standalone=self._standalone)
        else:
            self._loop = SyncLoop(config, self.world, placed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        """For a failure before ``train``, which cleans up by itself."""
        self._cleanup.__exit__(*failure)

    def train(self, on_row: Callable[[Record], None] = lambda row: None, callback: Callback | None = None) -> Record:
        """Train, evaluate, and return the summary. On rank 0, ``on_row`` and ``callback`` get each row of the log."""
        with stop_requests() as signals:
            try:
                next(self.turns(signals, on_row, callback))
            except StopIteration as end:
                return end.value
            except RuntimeError as error:
                if not (isinstance(error.__cause__, StopIteration) and "generator raised" in str(error)):
                    raise
                raise error.__cause__ from None  # A user's own, which Python wraps on its way through a generator.
        raise AssertionError("A run that shares its calls must be given its turns.")

    def turns(self, signals: list[int], on_row: Callable[[Record], None], callback: Callback | None) -> Turns[Record]:
        """``train``, for a caller that collects the signals, and may have several runs under way."""
        with self._cleanup:
            if self.finished:
                return self.folder.stamped(self.finished)
            with self._loop.recorder.noting_failure(self._unfinished):
                audience = Audience(signals, on_row, callback, self._loop.clock)
                summary = yield from self._train(audience)
                everyones = self.world.gather(signals, name="the end of the run")
        self.signals = list(dict.fromkeys(number for numbers in [signals, *everyones] for number in numbers))
        if audience.error:
            raise audience.error
        if "error" in summary:
            raise RankError(f"The callback on rank 0 raised {summary['error']}. The run is saved.")
        return self.folder.stamped(summary)

    def _unfinished(self, status: str) -> Record:
        return summarize(status, self.steps, self.world.size, self._loop.clock.seconds, on_device=self._on_device)

    def _train(self, audience: Audience) -> Turns[Record]:
        with self.agent.learners:
            failure = yield from self._loop.train(audience)
            self.agent.learners.close()
            self.driver.close()  # A simulator may allow no more copies than training had.
            raise_together(Group(self.world, self.world.rank), failure, "the end of training")
            summary = self._conclude(audience)
            if self.world.rank == 0:
                self._loop.recorder.conclude(summary)
        return summary

    def _conclude(self, audience: Audience) -> Record:
        digest = params_sha256(param.get_value() for param in self.agent.parameters())
        self.world.require_same(digest, name="the final parameters")
        everyone, scores = Group(self.world, self.world.rank), Record()
        if self.steps >= self.config.total_steps:
            scores = self._loop.evaluator.conclude(self.steps, self.agent, everyone, audience.interrupts)
        time = self._loop.clock.mean_over(everyone)
        status = "done" if scores else "interrupted"
        summary = summarize(status, self.steps, everyone.size, sum(time.values()), digest, on_device=self._on_device)
        slow, error = self._loop.slow_rank(), audience.error
        own: Record = {"slow_rank": dataclasses.asdict(slow) if slow else None}
        if self.world.rank == 0:
            own |= best_figures(self.folder)
        if error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            own |= {"status": status, "error": f"{type(error).__name__}: {error}"}
        return summary | {"time": time} | scores | everyone.gather(own, "the summary")[0]
