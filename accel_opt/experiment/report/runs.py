"""Finds the runs under a folder, and reads what a report needs of each."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt.experiment import loading, yaml_reader
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.rank_times import ACTIVITIES, RankTimes, read_rank_times
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.sweep.folder import SweepFolder, TrialFolder

# These say where a run stands, or have a picture of their own.
_NOT_FIGURES = {"steps", "seconds", "updates", "episodes", "return_mean", "eval_return_mean"}


@dataclasses.dataclass
class Run:
    #: Its folder, from the report's.
    name: str
    folder: TrialFolder
    state: str
    error: str
    config: dict[str, Any]
    #: What its sweep varies.
    swept: dict[str, Any]
    #: None until a run outside a sweep has ended.
    ranks: int | None
    steps: int
    #: Columns of steps, mean return and episodes, for the rows of the log that have an episode.
    returns: np.ndarray
    #: The same columns for the evaluations during training.
    evaluations: np.ndarray
    eval_return: float | None
    steps_per_second: float | None
    #: Seconds by activity, if the run recorded them.
    time: dict[str, float]
    rank_times: RankTimes

    def figures(self) -> dict[str, np.ndarray]:
        """Those columns for all else in the log. They are read anew, as a large sweep's would fill the memory."""
        rows = self.folder.rows()
        names = dict.fromkeys(name for row in rows for name in row if name not in _NOT_FIGURES)
        return {name: _columns(rows, name) for name in names}

    @property
    def train_return(self) -> float | None:
        """The mean over the episodes of the last tenth of the run; or the latest, if none ended there."""
        if not len(self.returns):
            return None
        late = self.returns[(self.returns[:, 0] > 0.9 * self.steps) | (self.returns[:, 0] == self.returns[-1, 0])]
        return float(np.average(late[:, 1], weights=late[:, 2]))


def find_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The runs, and a note for each that could not be read."""
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Give a sweep's folder, a folder of runs, or one run's.")
    runs, notes = [], []
    for path, entry in _walk(root, {}, set()):
        name = root.resolve().name if path == root else str(path.relative_to(root))
        try:
            runs.append(_read(TrialFolder(path), name, entry))
        except (ValueError, OSError, TypeError, KeyError, AttributeError) as error:
            notes.append(f"{name} is left out, as it cannot be read: {error}")
    if not runs:
        raise ConfigError("\n".join([f"{root} holds no run: no folder with config.yaml and metrics.jsonl.", *notes]))
    return runs, notes


def _walk(path: Path, planned: dict[Path, Any], seen: set[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each run folder with its entry in sweep.json. Links are followed, as they are how people gather runs."""
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    begun = (path / "config.yaml").is_file() and any((path / n).is_file() for n in ("metrics.jsonl", "summary.json"))
    if begun or path in planned:
        yield path, planned.get(path, {})
        return
    sweep = SweepFolder(path)
    if (path / "trials").is_dir() and (manifest := sweep.manifest()):
        planned = {sweep.trial(name).path: entry for name, entry in manifest["trials"].items()}
    with contextlib.suppress(PermissionError):
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _walk(child, planned, seen)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _columns(rows: Iterable[Record], name: str) -> np.ndarray:
    """Steps, value and weight. A mean over episodes weighs as much as it has of them."""
    by_episodes = name in ("return_mean", "length_mean") or name.startswith("episode/")
    having = {row["steps"]: row for row in rows if _number(row.get(name)) is not None}
    points = [(n, row[name], (row.get("episodes") or 1) if by_episodes else 1) for n, row in sorted(having.items())]
    return np.array(points, float).reshape(-1, 3)


def _read(folder: TrialFolder, name: str, entry: dict[str, Any]) -> Run:
    file = folder.path / "config.yaml"
    config = yaml_reader.read(file if file.exists() else folder.config_file)
    if not isinstance(config, dict):
        raise ValueError("its config holds no keys")
    # Filling in defaults keeps runs of two releases together. A config that is no longer valid is taken as it is.
    with contextlib.suppress(ConfigError):
        config = (folder.config() if file.exists() else loading.validate(config, name)).model_dump(mode="json")
    summary, status = folder.summary() or {}, folder.status()
    rows, time = folder.rows(), summary.get("time") or {}
    return Run(
        name=name,
        folder=folder,
        state=status.state,
        error=status.note,
        config=config,
        swept=entry.get("values", {}),
        ranks=summary.get("ranks", entry.get("ranks")),
        steps=int(summary.get("steps") or status.steps),
        returns=_columns(rows, "return_mean"),
        evaluations=_columns(rows, "eval_return_mean"),
        eval_return=_number(summary.get("eval_return_mean")),
        steps_per_second=_number(summary.get("steps_per_second")),
        time={activity: _number(time.get(activity)) or 0.0 for activity in ACTIVITIES} if time else {},
        rank_times=read_rank_times(folder.path),
    )
