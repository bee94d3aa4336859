"""Takes a run's policy away: into a program, or into an ONNX file. Neither starts MPI."""

import os
from pathlib import Path
from typing import Literal

from accel_opt._atomic import write_atomically
from accel_opt.experiment.borrowing import working_folder_on_path
from accel_opt.experiment.config import ConfigError, setting_up
from accel_opt.experiment.stored_policy import StoredPolicy
from accel_opt.rl.envs.watchdog import sparing_the_process
from accel_opt.rl.playing import LoadedPolicy, to_onnx


def load_policy(run: str | os.PathLike[str], which: Literal["latest", "best"] = "latest") -> LoadedPolicy:
    """A function from a batch of raw observations to their greedy actions. It needs no environment.

    Args:
        run: A run's folder, or that of one of its checkpoints.
        which: "best" is the policy with the highest score under ``eval.every_steps``.
    """
    if not isinstance(run, str | os.PathLike):
        raise ConfigError(f"run must be the path of a run's folder, such as summary['folder'], not {run!r:.200}.")
    with working_folder_on_path(), sparing_the_process(), setting_up():
        stored = StoredPolicy.open(Path(run).expanduser(), which)
        return LoadedPolicy(stored.agent(stored.folder.config()))


def export(run: Path, which: str, file: Path) -> int:
    """Returns the step that the policy is from."""
    with setting_up():
        stored = StoredPolicy.open(run, which)
        try:
            model = to_onnx(stored.agent(stored.folder.config()))
        except ImportError as error:
            raise ConfigError(str(error)) from error
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, model.SerializeToString())
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    return stored.checkpoint.steps
