"""A run as its standalone server sees it: workers come and go, and the folder is kept here."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from accel_opt.experiment import init_from
from accel_opt.experiment.centre import PLACEMENT, Centre
from accel_opt.experiment.config import Config, ConfigError, setting_up
from accel_opt.experiment.evaluating import Evaluator, best_figures
from accel_opt.experiment.metrics import staleness_figures
from accel_opt.experiment.placing import for_agent
from accel_opt.experiment.recording import Recorder, Snapshot
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import params_sha256, summarize
from accel_opt.optim.serving import ParameterServer
from accel_opt.rl.agents import idle_agent
from accel_opt.rl.faults import DataError
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import inside
from accel_opt.sync import world
from accel_opt.sync.stores.server import ServerSummary


class ServedRun:
    """Like a ``Run``, it goes on from the folder's latest checkpoint, and has no work if it is ``finished``."""

    def __init__(self, config: Config, name: str, out: Path | None, address: str, keys: Path | None) -> None:
        self.config = config = RunFolder.as_begun(out, f"{name}-server", config)
        self.steps, self._seconds = 0, 0.0
        with setting_up(), contextlib.ExitStack() as self._cleanup:
            if world().size > 1:
                raise ConfigError("A server is one process. Start it without mpirun.")
            if config.agent.name == "acktr":
                raise ConfigError("acktr cannot run under the async strategy, so it has no server. Use train.")
            if config.env.on_device is True:
                raise ConfigError("env.on_device is true, but a server's workers step environments on the host.")
            if config.optimizer.has_own_rule:
                raise ConfigError("A server cannot run a rule of your own (optimizer.update_method). Use train.")
            if fault := config.fault_on(1, served=True):
                raise ConfigError(fault)
            self.folder = RunFolder.claim(out, f"{name}-server", config)
            self._cleanup.callback(self.folder.release)
            self.finished = self.folder.finished(config)
            if not self.finished:
                self._set_up(address, keys)
            self._cleanup = self._cleanup.pop_all()

    def _set_up(self, address: str, keys: Path | None) -> None:
        config, checkpoint = self.config, self.folder.latest_checkpoint(self.config)
        world().use_device("cpu")  # The GPUs are for the workers.
        self._agent = idle_agent(config)
        source = None if checkpoint else config.init_from
        inherited = init_from.take_over(source, self._agent) if source else {}
        params = self._agent.network.get_params()
        self._server = ParameterServer(
            [param.get_value() for param in params],
            names=[param.name for param in params],
            update_method=config.optimizer.update_method,
            update_method_args=config.optimizer.update_method_args,
            groups=config.optimizer.model_dump()["groups"],
            strategy=for_agent(config.async_strategy(), config, self._agent),
            address=address,
            keys=keys,
            until_tally=config.total_steps,
        )
        self._cleanup.callback(self._server.close)
        self._centre = Centre(self._agent, self._server._report, self._server.state_dict)
        self._recorder = Recorder(self.folder, config, Group(None), self._snapshot, checkpoint)
        self._evaluator = Evaluator(config, self._agent, self.folder, PLACEMENT)
        if checkpoint:
            self.steps, self._seconds = checkpoint.steps, sum(checkpoint.manifest["time"].values())
            self._server.load_state_dict(inside("optimizer", checkpoint.read("team")))
        self._centre.begin(checkpoint, inherited)
        self.address = self._server.address
        self.folder.begin(config, self.steps)
        if source:  # From here on, the run does without it.
            self._recorder.try_to_save(0)

    def serve(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Serve until the workers have taken ``total_steps`` and left, and return the summary."""
        with self._cleanup:
            if self.finished:
                return self.finished
            with self._recorder.noting_failure(self._unfinished):
                return self._serve(on_row)

    def _unfinished(self, status: str) -> Record:
        state = self._server.summary()
        return summarize(status, self.steps, state.joined, self._seconds) | _figures(state)

    def _serve(self, on_row: Callable[[Record], None]) -> Record:
        config, evaluator, last = self.config, self._evaluator, time.perf_counter()
        failures: list[DataError] = []

        def advance(state: ServerSummary) -> None:
            nonlocal last
            earlier, last = last, time.perf_counter()
            self._centre.refresh()
            self.steps, self._seconds = state.tally, self._seconds + (last - earlier) * bool(state.joined)

        def log(before: int, state: ServerSummary) -> None:
            """The workers wait during an evaluation."""
            nonlocal last
            row = self._centre.take_row(self._seconds) | _workers(state)
            if evaluator.is_due(before, self.steps):
                try:
                    row |= evaluator.evaluate(self.steps, self._centre.state(), Group(None), lambda: bool(stop))
                except DataError as error:
                    failures.append(error)
                    self._server.stop()
                last = time.perf_counter()
            self._recorder.log(row, on_row)

        def on_progress(state: ServerSummary) -> None:
            if stop:
                self._server.stop()
            before = self.steps
            advance(state)
            due = periods_passed(before, self.steps, config.log.every_steps) or evaluator.is_due(before, self.steps)
            if due and self.steps < config.total_steps:  # The last row waits until the workers have left.
                log(before, state)
            self._recorder.save_if_due(before, self.steps)

        with stop_requests() as stop:
            vector, state = self._server.run(on_progress, every=0.1)
            advance(state)
            done, scores = self.steps >= config.total_steps, Record()
            if done and self._centre.has_unlogged_steps:
                log(self.steps, state)
            self._recorder.save(self.steps)
            if failures:
                raise failures[0]
            if done:
                self._agent.load_policy(self._centre.state())
                done = bool(scores := evaluator.conclude(self.steps, self._agent, Group(None), lambda: bool(stop)))
            status = "done" if done else "interrupted"
            summary = summarize(status, self.steps, state.joined, self._seconds, params_sha256([vector]))
            self._recorder.conclude(summary := summary | scores | best_figures(self.folder) | _figures(state))
        return summary

    def _snapshot(self) -> Snapshot:
        return self._centre.snapshot(1, {"other": self._seconds}, self._centre.state())


def _workers(state: ServerSummary) -> Record:
    return {f"workers_{name}": getattr(state, name) for name in ("joined", "live", "finished", "lost")}


def _figures(state: ServerSummary) -> Record:
    return {"updates": state.steps} | staleness_figures(state.staleness) | _workers(state)
