"""The run loop: rounds of acting and learning, with logs, checkpoints and a final evaluation."""

import contextlib
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from accel_opt.experiment.config import Config, ConfigError, setting_up
from accel_opt.experiment.metrics import Metrics, norms_by_name, staleness_figures
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import Record, greedy_scores, params_sha256, summarize
from accel_opt.optim.strategies import Async
from accel_opt.rl.agents import AGENTS
from accel_opt.rl.envs import make_groups
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.team import Stream, Team, derive_seed
from sync import world

# A rank that is told to stop adds this to the count of steps, which every rank reads under every strategy.
_STOP = 1 << 44


class Run:
    """One rank's part in a training run, or with ``connect`` that of a standalone worker.

    Whatever is wrong with the config shows before a folder is made.
    """

    def __init__(
        self, config: Config, name: str, out: Path | None = None, connect: str | None = None, keys: Path | None = None
    ) -> None:
        self.config, self.world, self.steps = config, world(), 0
        self._seconds, self._standalone = 0.0, connect is not None
        with setting_up():
            strategy = self._strategy(connect, keys)
            self._asynchronous = isinstance(strategy, Async)
            # A standalone worker needs its seeds before the server can number it.
            number = secrets.randbits(40) if connect else self.world.rank
            self.team = Team(None if self._asynchronous else self.world, number)
            self.world.use_device(config.device)
            self.team.require_enough(config.env.count, "env.count")
            seeds = [derive_seed(config.seed, Stream.TRAINING_ENV, n) for n in self.team.share(config.env.count)]
            self.sampler = Sampler(make_groups(config.env, seeds))
            self.agent = AGENTS[config.agent.name](config, self.sampler.spaces, self.team)
            self.agent.start(strategy)
        path = str(RunFolder.create(out, name, config).path) if self.world.rank == 0 else None
        self.folder = RunFolder(Path(self.world.gather(path, name="the run's folder")[0]))

    def _strategy(self, connect: str | None, keys: Path | None) -> Async | str | None:
        name, size = self.config.strategy, self.world.size
        if connect and size > 1:
            raise ConfigError("Start workers with --connect outside mpirun, which would end them all when one dies.")
        if keys and not connect:
            raise ConfigError("--keys goes with --connect. A job's own server makes its keys itself.")
        if connect or name == "async":
            return self.config.async_strategy(connect, keys)
        if name == "single" and size > 1:
            raise ConfigError(f"strategy is single, but there are {size} ranks. Use sync or async.")
        return None if name == "auto" else name

    def train(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Train, evaluate, and return the summary. On rank 0, ``on_row`` gets each row of the log."""
        try:
            with contextlib.closing(self.sampler), stop_requests() as stop, self.agent.optimizer:
                self._loop(stop, on_row)
            self.steps = self.agent.optimizer.tally(0) % _STOP  # With the other workers' last rounds.
            self._checkpoint()
            summary = self._conclude()
        except BaseException as error:
            # Any rank writes this, as the job ends before rank 0 could hear of it.
            failed = summarize("failed", self.steps, self.world.size, self._seconds)
            with contextlib.suppress(OSError):
                self.folder.write_summary(failed | {"error": f"{type(error).__name__}: {error}"})
            raise
        if self.world.rank == 0:
            self.folder.write_summary(summary)
        return summary

    def _loop(self, stop: list[int], on_row: Callable[[Record], None]) -> None:
        config, agent, metrics = self.config, self.agent, Metrics(self.team)
        optimizer, start, stopping = agent.optimizer, time.perf_counter(), False
        self.steps = optimizer.tally(0) % _STOP  # A worker may join late.
        while not stopping:
            before, figures = self.steps, agent.run_round(self.sampler, self.steps)
            metrics.add(figures)
            metrics.add_episodes(self.sampler.take_episodes())
            if config.optimizer.statistics and "loss" in figures:
                metrics.add(norms_by_name(optimizer.statistics()))
            leaving = bool(stop) and self._standalone  # The others go on without it.
            tally = optimizer.tally(agent.round_length * agent.n_envs + _STOP * (bool(stop) and not leaving))
            self.steps, self._seconds = tally % _STOP, time.perf_counter() - start
            stopping = leaving or tally >= config.total_steps

            if stopping or periods_passed(before, self.steps, config.log.every_steps):
                row = self._counts() | metrics.take_row()
                if self.world.rank == 0:
                    self.folder.log(row)
                    on_row(row)
            if not stopping and periods_passed(before, self.steps, config.checkpoint.every_steps):
                self._checkpoint()

    def _counts(self) -> Record:
        optimizer = self.agent.optimizer
        counts = {
            "steps": self.steps,
            "seconds": round(self._seconds, 3),
            "updates": optimizer.steps,
            "skipped_updates": optimizer.skipped_steps,
        }
        return counts | staleness_figures(optimizer.staleness) if self._asynchronous else counts

    def _checkpoint(self) -> None:
        if self.world.rank == 0:
            self.folder.save_checkpoint(self.steps, self.agent.state_dict(), self.config.checkpoint.keep)

    def _conclude(self) -> Record:
        digest = params_sha256(param.get_value() for param in self.agent.network.get_params())
        self.world.require_same(digest, name="the final parameters")
        done = self.steps >= self.config.total_steps
        summary = summarize("done" if done else "interrupted", self.steps, self.world.size, self._seconds, digest)
        return summary | greedy_scores(self.agent, self.config, Team(self.world, self.world.rank)) if done else summary
