"""Training as one call, for Python and for the command."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from accel_opt.experiment import python_values, stopping
from accel_opt.experiment.audience import Callback
from accel_opt.experiment.borrowing import borrowed_process, working_folder_on_path
from accel_opt.experiment.config import Config, ConfigError, setting_up
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.training import Run
from accel_opt.rl.envs.watchdog import sparing_the_process

#: It goes around a run that is set up, and yields a function that shows a row.
Display = Callable[[Run], contextlib.AbstractContextManager[Callable[[Record], None]]]

logger = logging.getLogger("accel_opt")


def train(
    config: python_values.Source,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Record:
    """Run what ``accel-opt train`` runs, and return the summary. The same call again resumes the run.

    Under mpirun every rank makes the call. After Ctrl-C the run is saved, and then KeyboardInterrupt is raised.

    Args:
        config: The name of a shipped config, the path of a YAML file, or a dict with what such a file holds.
        overrides: Values by dotted key, such as ``{"optimizer.learning_rate": 1e-3}``.
        out: The run's folder. By default it is one under runs/, and the summary names it under "folder".
        callback: Gets each row of the log, on rank 0. If it returns False, the run is saved and stops.
    """
    if not (callback is None or callable(callback)):
        raise ConfigError(f"callback must be a function that takes a row of the log, not {callback!r:.200}.")
    if not isinstance(out, str | os.PathLike | None):
        raise ConfigError(f"out must be the path of a folder, not {out!r:.200}.")
    with working_folder_on_path(), sparing_the_process():
        settings, name = python_values.read(config, overrides)
        folder = None if out is None else Path(out).expanduser()
        summary, signals = run_config(settings, name, folder, _quietly, callback=callback, absolute=True)
    gc.collect()  # A run's objects form cycles, and its replay must not crowd out the next one's.
    stopping.pass_on(signals, f"The run in {summary['folder']} is saved at step {summary['steps']:,}.")
    return summary


@contextlib.contextmanager
def _quietly(run: Run) -> Iterator[Callable[[Record], None]]:
    if run.finished and run.world.rank == 0:  # Whoever has just changed their own code expects new training.
        logger.warning(
            "%s holds this run, finished, so nothing is trained. A larger total_steps extends it, and another out "
            "repeats it.",
            run.folder.path,
        )
    yield lambda row: None


def run_config(
    config: Config,
    name: str,
    out: Path | None,
    display: Display,
    *,
    callback: Callback | None = None,
    absolute: bool = False,
    connect: str | None = None,
    keys: Path | None = None,
) -> tuple[Record, list[int]]:
    """The summary, and the signals that any rank has had."""
    with contextlib.ExitStack() as stack:
        with setting_up():
            stack.enter_context(borrowed_process())
        run = stack.enter_context(Run(config, name, out, connect, keys, absolute=absolute))
        return run.train(stack.enter_context(display(run)), callback), run.signals
