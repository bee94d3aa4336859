"""A run as its standalone server sees it: workers come and go, and the folder is kept here."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from accel_opt.experiment.config import Config, ConfigError, setting_up
from accel_opt.experiment.metrics import staleness_figures
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.summary import Record, greedy_scores, params_sha256, summarize
from accel_opt.optim.serving import ParameterServer
from accel_opt.optim.vector import Layout
from accel_opt.rl.agents import AGENTS
from accel_opt.rl.envs import make_groups
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.team import Team
from sync import world
from sync.stores.server import ServerSummary


class ServedRun:
    def __init__(self, config: Config, name: str, out: Path | None, address: str, keys: Path | None) -> None:
        self.config = config
        with setting_up():
            if world().size > 1:
                raise ConfigError("A server is one process. Start it without mpirun.")
            world().use_device("cpu")  # The GPUs are for the workers.
            with contextlib.closing(make_groups(config.env, [0])[0]) as envs:
                self._agent = AGENTS[config.agent.name](config, envs.spaces, Team(None))
            self._params = self._agent.network.get_params()
            self._server = ParameterServer(
                [param.get_value() for param in self._params],
                update_method=config.optimizer.update_method,
                update_method_args=config.optimizer.update_method_args,
                strategy=config.async_strategy(),
                address=address,
                keys=keys,
                until_tally=config.total_steps,
            )
        self.address, self._layout = self._server.address, Layout(self._params)
        self.folder = RunFolder.create(out, name, config)

    def serve(self, on_row: Callable[[Record], None] = lambda row: None) -> Record:
        """Serve until the workers have taken ``total_steps`` and left, and return the summary."""
        config, steps, start = self.config, 0, time.perf_counter()

        def on_progress(state: ServerSummary) -> None:
            nonlocal steps, start
            if stop:
                self._server.stop()
            if not state.joined:
                start = time.perf_counter()
            before, steps = steps, state.tally
            if periods_passed(before, steps, config.log.every_steps):
                row = {"steps": steps, "seconds": round(time.perf_counter() - start, 3)} | _figures(state)
                self.folder.log(row)
                on_row(row)
            if periods_passed(before, steps, config.checkpoint.every_steps):
                self._checkpoint(steps, self._server.vector())

        with stop_requests() as stop:
            vector, state = self._server.run(on_progress, every=0.1)
        seconds, done = time.perf_counter() - start, state.tally >= config.total_steps
        self._checkpoint(state.tally, vector)
        summary = summarize(
            "done" if done else "interrupted", state.tally, state.joined, seconds, params_sha256([vector])
        )
        # Observation statistics are each worker's own, so without them only the workers can score the policy.
        if done and not config.env.normalize_observations:
            for param, value in zip(self._params, self._layout.split(vector), strict=True):
                param.set_value(value)
            summary |= greedy_scores(self._agent, config, Team(None))
        summary |= _figures(state)
        self.folder.write_summary(summary)
        return summary

    def _checkpoint(self, steps: int, vector: np.ndarray) -> None:
        parts = zip(self._layout.keys, self._layout.split(vector), strict=True)
        tensors = {f"optimizer/params/{key}": value for key, value in parts}
        self.folder.save_checkpoint(steps, tensors, self.config.checkpoint.keep)


def _figures(state: ServerSummary) -> Record:
    workers = {f"workers_{name}": getattr(state, name) for name in ("joined", "live", "finished", "lost")}
    return {"updates": state.steps} | staleness_figures(state.staleness) | workers
