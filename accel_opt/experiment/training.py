"""The run loop: rounds of acting and learning, with logs, checkpoints and a final evaluation."""

import contextlib
import hashlib
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.metrics import Metrics
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.rl.agents import AGENTS
from accel_opt.rl.envs import make_groups
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.team import Stream, Team, derive_seed
from sync import world

Record = dict[str, Any]


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """A list that SIGINT, SIGTERM and SIGUSR1 are added to. A second SIGINT raises as usual."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def params_sha256(arrays: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


class Run:
    """One rank's part in a training run. Whatever is wrong with the config shows before a folder is made."""

    def __init__(self, config: Config, name: str, out: Path | None = None) -> None:
        self.config, self.world, self.steps = config, world(), 0
        self._seconds = 0.0
        if config.strategy == "single" and self.world.size > 1:
            raise ConfigError(f"strategy is single, but there are {self.world.size} ranks. Use sync or async.")
        self.team = Team(self.world, self.world.rank)
        try:
            self.world.use_device(config.device)
            self.team.require_enough(config.env.count, "env.count")
            seeds = [derive_seed(config.seed, Stream.TRAINING_ENV, n) for n in self.team.share(config.env.count)]
            self.sampler = Sampler(make_groups(config.env, seeds))
            self.agent = AGENTS[config.agent.name](config, self.sampler.spaces, self.team)
            self.agent.start(None if config.strategy == "auto" else config.strategy)
        except (ValueError, RuntimeError, MemoryError) as error:
            raise ConfigError(str(error)) from error
        path = str(RunFolder.create(out, name, config).path) if self.world.rank == 0 else None
        self.folder = RunFolder(Path(self.world.gather(path, name="the run's folder")[0]))

    def train(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Train, evaluate, and return the summary. On rank 0, ``on_row`` gets each row of the log."""
        try:
            with contextlib.closing(self.sampler), stop_requests() as stop, self.agent.optimizer:
                self._loop(stop, on_row)
            self._checkpoint()
            summary = self._conclude()
        except BaseException as error:
            # Any rank writes this, as the job ends before rank 0 could hear of it.
            with contextlib.suppress(OSError):
                self.folder.write_summary(self._summary("failed") | {"error": f"{type(error).__name__}: {error}"})
            raise
        if self.world.rank == 0:
            self.folder.write_summary(summary)
        return summary

    def _loop(self, stop: list[int], on_row: Callable[[Record], None]) -> None:
        config, agent, metrics = self.config, self.agent, Metrics(self.team)
        start, stopping, updates = time.perf_counter(), False, 0
        while not stopping:
            before = self.steps
            metrics.add(agent.run_round(self.sampler, self.steps))
            metrics.add_episodes(self.sampler.take_episodes())
            if config.optimizer.statistics and agent.optimizer.steps > updates:
                metrics.add(self._statistics())
            updates = agent.optimizer.steps
            self.steps += agent.round_length * config.env.count
            self._seconds = time.perf_counter() - start
            stopping = self.steps >= config.total_steps or any(self.team.gather(bool(stop), "the decision to stop"))

            if stopping or self.steps // config.log.every_steps > before // config.log.every_steps:
                counts = {"updates": updates, "skipped_updates": agent.optimizer.skipped_steps}
                row = {"steps": self.steps, "seconds": round(self._seconds, 3)} | counts | metrics.take_row()
                if self.world.rank == 0:
                    self.folder.log(row)
                    on_row(row)
            if not stopping and self.steps // config.checkpoint.every_steps > before // config.checkpoint.every_steps:
                self._checkpoint()

    def _statistics(self) -> dict[str, float]:
        found = self.agent.optimizer.statistics()
        norms = {"grad_norm": found.grad_norm, "step_norm": found.step_norm}
        for kind, by_key in (("grad_norm", found.grad_norms), ("step_norm", found.step_norms)):
            norms |= {f"{kind}/{key.partition(':')[2]}": value for key, value in by_key.items()}
        return {name: value.mean() for name, value in norms.items()}

    def _checkpoint(self) -> None:
        if self.world.rank == 0:
            self.folder.save_checkpoint(self.steps, self.agent.state_dict(), self.config.checkpoint.keep)

    def _conclude(self) -> Record:
        config = self.config
        digest = params_sha256([param.get_value() for param in self.agent.network.get_params()])
        self.world.require_same(digest, name="the final parameters")
        if self.steps < config.total_steps:
            return self._summary("interrupted") | {"params_sha256": digest}
        everyone = Team(self.world, self.world.rank)
        scores = evaluate(
            self.agent.greedy_policy, config.env, config.seed, config.eval.episodes, config.eval.max_steps, everyone
        )
        mean = float(np.mean(scores)) if scores else None
        return self._summary("done") | {"eval_return_mean": mean, "eval_returns": scores, "params_sha256": digest}

    def _summary(self, status: str) -> Record:
        return {
            "status": status,
            "steps": self.steps,
            "ranks": self.world.size,
            "seconds": self._seconds,
            "steps_per_second": self.steps / self._seconds if self._seconds else None,
            "eval_return_mean": None,
            "params_sha256": None,
        }
