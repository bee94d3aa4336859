"""The run loop: rounds of acting and learning, with logs, checkpoints and a final evaluation."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.compile_cache import use_compile_cache
from accel_opt.experiment.config import Config, ConfigError, InUseError, setting_up
from accel_opt.experiment.metrics import Clock, Metrics, norms_by_name, staleness_figures
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import greedy_scores, params_sha256, summarize
from accel_opt.optim.strategies import Async, Single
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents import AGENTS
from accel_opt.rl.envs import make_groups
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import MOST_STEPS
from accel_opt.rl.state import State, inside, nested
from accel_opt.rl.team import Stream, Team, derive_seed
from accel_opt.sync import world

# A rank that is told to stop adds this to the count of steps, which every rank reads under every strategy.
_STOP = 2 * MOST_STEPS

logger = logging.getLogger("accel_opt")


class Run:
    """One rank's part in a training run, or with ``connect`` that of a standalone worker.

    Making one goes on from the folder's latest checkpoint. Whatever is wrong with the config shows before anything
    in the folder changes.

    Attributes:
        finished: The summary, if the folder holds this run complete. There is then no agent.
    """

    def __init__(
        self, config: Config, name: str, out: Path | None = None, connect: str | None = None, keys: Path | None = None
    ) -> None:
        self.config, self.world, self.steps = config, world(), 0
        self._standalone, self._clock = connect is not None, Clock()
        self.folder = RunFolder(Path())
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(lambda: self.folder.release())
            with setting_up():
                strategy = self._strategy(connect, keys)
                path, self.finished, latest = self._on_rank_0(self._claim, out, name)
                if self.world.rank:
                    self.folder = RunFolder(Path(path))
                if not self.finished:
                    self._set_up(strategy, latest and Checkpoint(Path(latest[0]), latest[1]))
            self._cleanup = self._cleanup.pop_all()

    def _strategy(self, connect: str | None, keys: Path | None) -> Strategy:
        size = self.world.size
        if connect and size > 1:
            raise ConfigError("Start workers with --connect outside mpirun, which would end them all when one dies.")
        if keys and not connect:
            raise ConfigError("--keys goes with --connect. A job's own server makes its keys itself.")
        if fault := self.config.fault_on(size):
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
        worker = self._standalone
        self.folder = folder = RunFolder.claim(out, name + "-worker" * worker, self.config, fresh=worker)
        if worker:  # Its server knows where the run stands.
            return [str(folder.path), None, None]
        finished = folder.finished(self.config)
        latest = None if finished else folder.latest_checkpoint(self.config)
        return [str(folder.path), finished, latest and [str(latest.path), latest.manifest]]

    def _set_up(self, strategy: Strategy, checkpoint: Checkpoint | None) -> None:
        config, self._asynchronous = self.config, isinstance(strategy, Async)
        # A standalone worker needs its seeds before the server can number it.
        number = secrets.randbits(40) if self._standalone else self.world.rank
        self.team = Team(None if self._asynchronous else self.world, number)
        use_compile_cache()
        strategy._prepare(self.world)  # A mesh must form before JAX starts.
        self.world.use_device(config.device)
        self._envs, self._metrics = self.team.share(config.env.count), Metrics(self.team)
        # Where a checkpoint holds no environments, the new ones must not play the run's first episodes again.
        start = [checkpoint.steps] if checkpoint and not checkpoint.has("env_0") else []
        seeds = [derive_seed(config.seed, Stream.TRAINING_ENV, n, *start) for n in self._envs]
        self.sampler = Sampler(make_groups(config.env, seeds))
        self._cleanup.callback(self.sampler.close)
        self.agent = AGENTS[config.agent.name](config, self.sampler.spaces, self.team)
        self.agent.start(strategy)
        if checkpoint:
            self._restore(checkpoint)
        # Asynchronous workers never stand still together, so rank 0 saves the central state alone.
        self._saves = not (self._asynchronous and self.world.rank)
        self._recorder = Recorder(self.folder, config, self.team, self._snapshot, checkpoint)
        self.agent.optimizer.tally(0 if self.world.rank else self.steps)
        if self._standalone:
            self.steps = self.agent.optimizer.tally(0)
            if (own := self.folder.checkpoints.latest(["team"])) and own.steps > self.steps:
                self.agent.optimizer.close()
                raise ConfigError(f"{self.folder.path} holds a run ahead of the server's. Choose another --out.")
        self._on_rank_0(self.folder.begin, config, self.steps)

    def _restore(self, checkpoint: Checkpoint) -> None:
        agent, team, self.steps = self.agent, self.team, checkpoint.steps
        self._clock = Clock(checkpoint.manifest["time"])
        agent.load_state_dict(checkpoint.read("team"))
        if not checkpoint.has("env_0"):
            return agent.load_random_state({}, self.steps)
        ranks = checkpoint.manifest["ranks"]
        own = [checkpoint.read(f"rank_{rank}") for rank in range(team.number, ranks, team.size)]
        agent.load_random_state(own[0]["random"] if ranks == team.size else {}, self.steps)
        for state in own:
            self._metrics.add_sums(state["metrics"])
        games = []
        for env, index in enumerate(self._envs):
            state = checkpoint.read(f"env_{index}")
            agent.load_env_state(env, inside("agent", state))
            games.append(inside("game", state))
        for env in (lost := self.sampler.restore(games)):
            agent.cut_short(env)
        indices = [n for part in team.gather([self._envs[env] for env in lost], "the resumption") for n in part]
        if indices and self.world.rank == 0:
            logger.warning(
                "Environments %s did not come back the same from their seeds and actions, and begin new episodes. "
                "The run goes on, but will differ from an uninterrupted one.",
                indices,
            )
        return None

    def train(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Train, evaluate, and return the summary. On rank 0, ``on_row`` gets each row of the log."""
        with self._cleanup:
            if self.finished:
                return self.finished
            with self._recorder.noting_failure(self._unfinished):
                return self._train(on_row)

    def _unfinished(self, status: str) -> Record:
        return summarize(status, self.steps, self.world.size, self._clock.seconds)

    def _train(self, on_row: Callable[[Record], None]) -> Record:
        optimizer = self.agent.optimizer
        with stop_requests() as stop, optimizer:
            self._loop(stop, on_row)
            if self._asynchronous:
                optimizer.close()
                self.steps = optimizer.tally(0) % _STOP  # With the other workers' last rounds.
            if self._saves:
                self._recorder.save(self.steps)
            optimizer.close()
            summary = self._conclude(stop)
            if self.world.rank == 0:
                self._recorder.conclude(summary)
            self.world.barrier(name="the end of the run")
        return summary

    def _loop(self, stop: list[int], on_row: Callable[[Record], None]) -> None:
        config, agent, metrics, optimizer = self.config, self.agent, self._metrics, self.agent.optimizer
        stopping = self.steps >= config.total_steps
        self._clock.start()
        while not stopping:
            before, figures = self.steps, agent.run_round(self.sampler, self.steps)
            metrics.add(figures)
            metrics.add_episodes(self.sampler.take_episodes())
            if config.optimizer.statistics and "loss" in figures:
                metrics.add(norms_by_name(optimizer.statistics()))
            asked = bool(stop)
            leaving = asked and self._standalone  # The others go on without it.
            tally = optimizer.tally(agent.round_length * agent.n_envs + _STOP * (asked and not leaving))
            self.steps, stopping = tally % _STOP, leaving or tally >= config.total_steps

            if self.steps >= config.total_steps or periods_passed(before, self.steps, config.log.every_steps):
                row = self._counts() | metrics.take_row()
                if self.world.rank == 0:
                    self._recorder.log(row, on_row)
            if self._saves and not stopping:
                self._recorder.save_if_due(before, self.steps)
        self._clock.stop()

    def _counts(self) -> Record:
        optimizer = self.agent.optimizer
        counts = {
            "steps": self.steps,
            "seconds": round(self._clock.seconds, 3),
            "updates": optimizer.steps,
            "skipped_updates": optimizer.skipped_steps,
        }
        return counts | staleness_figures(optimizer.staleness) if self._asynchronous else counts

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.world.size, self._clock.mean_over(self.team), self._parts(self.agent.state_dict()))

    def _parts(self, common: State) -> Iterator[tuple[str, State]]:
        if self.world.rank == 0:
            yield "team", common
        if not self._asynchronous:
            yield f"rank_{self.world.rank}", {"random": self.agent.random_state(), "metrics": self._metrics.sums}
            for env, index in enumerate(self._envs):
                game, learned = self.sampler.env_state(env), self.agent.env_state(env)
                yield f"env_{index}", nested("game", game) | nested("agent", learned)

    def _conclude(self, stop: list[int]) -> Record:
        digest = params_sha256(param.get_value() for param in self.agent.network.get_params())
        self.world.require_same(digest, name="the final parameters")
        everyone, scores = Team(self.world, self.world.rank), None
        if self.steps >= self.config.total_steps:
            scores = greedy_scores(self.agent, self.config, everyone, lambda: bool(stop))
        time = self._clock.mean_over(everyone)
        summary = summarize("done" if scores else "interrupted", self.steps, everyone.size, sum(time.values()), digest)
        return summary | {"time": time} | (scores or {})
