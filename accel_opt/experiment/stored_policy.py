"""Finds a stored policy: a run's latest or best, or that of one checkpoint."""

import dataclasses
from pathlib import Path
from typing import Self

from accel_opt.experiment import fitting, migrate
from accel_opt.experiment.checkpoints import Checkpoint, Checkpoints
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.run_folder import BEST, RunFolder
from accel_opt.rl.agents import Agent, make_agent
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.state import State, inside

WHICH = ("latest", "best")
_TRIES = 5


@dataclasses.dataclass(frozen=True)
class StoredPolicy:
    folder: RunFolder
    checkpoint: Checkpoint
    #: The group's part of the checkpoint.
    common: State

    @classmethod
    def open(cls, path: Path, which: str = "latest") -> Self:
        """``path`` is a run's folder, its best/, or a checkpoint's. Nothing in it changes."""
        if which not in WHICH:
            raise ConfigError(f"which must be 'latest' or 'best', not {which!r}.")
        if (path / "manifest.json").exists():
            if which == "best" and path.resolve().parent.name != BEST:
                raise ConfigError(f"{path} is one checkpoint. For the best policy, name its run's folder.")
            checkpoint = Checkpoint.open(path, ["team"])
            return cls(RunFolder(path.resolve().parents[1]), checkpoint, checkpoint.read("team"))
        if path.name == BEST and (path.parent / "config.yaml").exists():
            path, which = path.parent, "best"
        folder = RunFolder(path)
        if not (path / "config.yaml").exists():
            raise ConfigError(_not_a_run(path))
        if found := _newest(folder.best if which == "best" else folder.checkpoints):
            return cls(folder, *found)
        if which == "best":
            raise ConfigError(
                f"{path} has no best policy: a run keeps one from its first evaluation on, if it has eval.every_steps. "
                "Take the latest, or train with that key."
            )
        raise ConfigError(f"{path} holds no checkpoint. Name a run's folder, or one in its checkpoints/.")

    def spaces(self) -> Spaces:
        return migrate.spaces(self.checkpoint.manifest, self.folder.config)

    def agent(self, config: Config) -> Agent:
        """With this policy, but neither environments nor an optimizer. ``config`` is the run's."""
        if config.env.normalize_observations and not inside("observations", self.common):
            raise ConfigError(
                f"{self.folder.path} is an old server's, without observation statistics. Take a worker's folder."
            )
        agent = make_agent(config, self.spaces(), Group(None))
        fitting.require_fit(
            fitting.shapes(fitting.stored_parameters(inside("optimizer", self.common))),
            fitting.shapes(fitting.named(agent.network.get_params())),
            f"{self.checkpoint.path} does not fit the network that its config now makes",
            "Undo the change to config.yaml, or to the code that it names.",
        )
        agent.load_policy(self.common)
        return agent


def _not_a_run(path: Path) -> str:
    if (path / "trials").is_dir():
        return f"{path} is a sweep's folder. Name one of the runs in its trials/."
    cause = "holds no checkpoint" if path.is_dir() else "is not a folder"
    return f"{path} {cause}. Name a run's folder, or one in its checkpoints/."


def _newest(checkpoints: Checkpoints, tries: int = _TRIES) -> tuple[Checkpoint, State] | None:
    """A run that is still going may replace it while it is read."""
    paths = checkpoints.paths()
    try:
        checkpoint = checkpoints.latest(["team"])
        return (checkpoint, checkpoint.read("team")) if checkpoint else None
    except (ConfigError, FileNotFoundError):
        if not tries or checkpoints.paths() == paths:
            raise
    return _newest(checkpoints, tries - 1)
