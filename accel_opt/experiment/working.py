"""An async worker's part in a run: it reports each round to the centre, and saves what is its own."""

import contextlib
import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from accel_opt.experiment.centre import PLACEMENT, Centre, Peaks, Totals, as_rows
from accel_opt.experiment.checkpoints import Checkpoint, Checkpoints
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.metrics import Metrics
from accel_opt.experiment.recording import Snapshot
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.optim.agent_learner import AsyncLearner
from accel_opt.rl.drivers.driver import Driver
from accel_opt.rl.group import Group
from accel_opt.rl.normalization import Moments
from accel_opt.rl.state import State
from accel_opt.sync.stores.ledger import added_sample


def own_checkpoints(folder: RunFolder, rank: int) -> Checkpoints:
    """They are named by the worker's own steps. Workers never stand still together, so each saves by itself."""
    return Checkpoints(folder.path / "workers" / str(rank))


class Worker:
    """``metrics`` has the figures that a standalone worker has yet to put in its own log."""

    def __init__(self, driver: Driver, metrics: Metrics) -> None:
        agent = driver.agent
        assert isinstance(agent.learner, AsyncLearner)
        self._driver, self._agent, self._learner, self._metrics = driver, agent, agent.learner, metrics
        self.centre = Centre(agent, agent.learner.report, agent.optimizer.state_dict)
        #: What the centre has heard of this worker's totals, and the moments that its round began with.
        self._told, self._began_with = Totals(), dict[str, np.ndarray]()

    def restore(self, common: State, own: Checkpoint | None) -> None:
        """Collective if ``common`` holds the optimizer's state."""
        if own:
            envs = (own.read(f"env_{n}") for n in range(len(self._driver.envs)))
            rank = own.read("rank_0")
            self._driver.begin_anew(common | own.read("team"), envs, rank["own_steps"])
            self._metrics.add_sums(rank["metrics"])
        else:
            self._driver.begin(common or None)
        self._told, self._began_with = self._totals(), self._moments()

    def _totals(self) -> Totals:
        optimizer, staleness = self._agent.optimizer, self._agent.optimizer.staleness
        total = round(staleness.mean * staleness.pushes)
        return Totals(optimizer.skipped_steps, staleness.pushes, total, staleness.dropped)

    def _moments(self) -> dict[str, np.ndarray]:
        return {name: as_rows(each.to_state()) for name, each in self._agent.moments(self._driver.state).items()}

    def report(self, steps: int, figures: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
        """Tell the centre of a round, and take the run's normalizers for the next."""
        metrics, totals = Metrics(Group(None)), self._totals()
        metrics.add(figures, slice(None))
        samples = {name: added_sample(self._began_with[name], now) for name, now in self._moments().items()}
        peaks = Peaks(self._agent.optimizer.staleness.max)
        self.centre.report(steps, metrics.sums, Totals(*np.subtract(totals, self._told)), peaks, samples)
        self._told = totals
        if pooled := self.centre.moments():
            moments = {name: Moments.from_state(state) for name, state in pooled.items()}
            self._driver.state = self._agent.with_moments(self._driver.state, moments)
            self._began_with = {name: as_rows(state) for name, state in pooled.items()}

    def flush(self) -> None:
        """Leave nothing that the centre has not heard of."""
        self._learner.flush()
        self.report(0, {})

    def snapshot(self) -> Snapshot:
        """Its replay, its target network and its counts."""
        driver, central = self._driver, tuple(f"{name}/" for name in ("optimizer", *self._agent.moment_shapes))
        common = self._agent.common_state(driver.state)
        team = {key: value for key, value in common.items() if not key.startswith(central)}
        rank = {"metrics": self._metrics.sums, "own_steps": driver.own_steps}
        envs = ((f"env_{n}", state) for n, state in enumerate(self._agent.env_states(driver.state)))
        return Snapshot(1, {}, PLACEMENT, self._agent.spaces, itertools.chain([("team", team), ("rank_0", rank)], envs))


def claim_folder(out: Path | None, name: str, config: Config, centre: Centre) -> RunFolder:
    """For a standalone worker. Without ``out`` it takes over from a worker of this run that has ended, if any has."""
    for path in () if out else _left_behind(name, config):
        with contextlib.suppress(ConfigError):  # It is in use, or cannot be opened.
            if _run_of(RunFolder(path).checkpoints.latest(["team"])) == centre.run:
                return RunFolder.claim(path, name, config)
    folder = RunFolder.claim(out, name, config, fresh=True)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.release)
        latest = folder.checkpoints.latest(["team"])
        if latest and _run_of(latest) != centre.run:
            if latest.steps > centre.steps:
                raise ConfigError(f"{folder.path} holds a run ahead of the server's. Choose another --out.")
            if own_checkpoints(folder, 0).paths():
                raise ConfigError(f"{folder.path} holds a worker of another server's run. Choose another --out.")
        stack.pop_all()
    return folder


def _left_behind(name: str, config: Config) -> Iterator[Path]:
    stem = f"{name}-{config.fingerprint()[:8]}"
    for path in sorted(Path("runs").glob(f"{glob.escape(stem)}*")):
        if re.fullmatch(r"(-\d+)?", path.name.removeprefix(stem)):
            yield path


def _run_of(checkpoint: Checkpoint | None) -> int | None:
    return checkpoint.read("team").get("log", {}).get("peaks", {}).get("run") if checkpoint else None
