"""Finds the runs under a folder, and reads what a report needs of each."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt.experiment import loading, yaml_reader
from accel_opt.experiment.config import ConfigError, by_dotted_key
from accel_opt.experiment.rank_times import ACTIVITIES, RankTimes, read_rank_times
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.folder import SweepFolder, TrialFolder

#: The scores that every run of an agent has, by the names that a report's files give them.
RETURNS = {"eval_return": "greedy return", "train_return": "return in the last tenth of training"}
# Any larger number counts as infinite, since sums and axes would overflow.
_LARGEST = 1e150


@dataclasses.dataclass
class Run:
    #: Its folder, from the report's.
    name: str
    folder: TrialFolder
    state: str
    error: str
    #: The ``module:name`` of a user's function, if the run is a call of that.
    function: str | None
    seed: Any
    #: For a function, only its ``settings``.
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
    #: The names of the numbers in its log, and in its summary.
    logged: tuple[str, ...]
    summarized: tuple[str, ...]
    eval_return: float | None
    train_return: float | None
    #: The value of what the user chose to rank by.
    score: float | None
    steps_per_second: float | None
    #: Seconds by activity, if the run recorded them.
    time: dict[str, float]
    rank_times: RankTimes

    def value(self, metric: str) -> float | None:
        """One of ``RETURNS``, or else the chosen score."""
        return getattr(self, metric) if metric in RETURNS else self.score

    def columns(self, figures: Iterable[tuple[str, str]]) -> list[np.ndarray]:
        """For each figure's name and its x. The log is read anew, as those of a large sweep would fill the memory."""
        rows = self.folder.rows()
        return [_columns(rows, name, x) for name, x in figures]


def find_runs(root: Path, score: str | None = None) -> tuple[list[Run], list[str]]:
    """The runs, and a note for each that could not be read."""
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Give a sweep's folder, a folder of runs, or one run's.")
    runs, notes = [], []
    for path, entry in _walk(root, {}, set()):
        name = root.resolve().name if path == root else str(path.relative_to(root))
        try:
            runs.append(_read(TrialFolder(path), name, entry, score))
        except (ValueError, OSError, TypeError, KeyError, AttributeError, OverflowError) as error:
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
    return float(value) if isinstance(value, int | float) and abs(value) <= _LARGEST else None


def _columns(rows: Iterable[Record], name: str, x: str = "steps") -> np.ndarray:
    """x, value and weight. A mean over episodes weighs as much as it has of them."""
    by_episodes = name in ("return_mean", "length_mean") or name.startswith("episode/")
    points = {}
    for row in rows:
        if (value := _number(row.get(name))) is not None and (at := _number(row.get(x))) is not None:
            points[at] = at, value, max(_number(row.get("episodes")) or 1, 1) if by_episodes else 1
    return np.array(sorted(points.values()), float).reshape(-1, 3)


def _late_mean(columns: np.ndarray, steps: int) -> float | None:
    """Over the last tenth of a run; or the latest value, if it logged none there."""
    if not len(columns):
        return None
    late = columns[(columns[:, 0] > 0.9 * steps) | (columns[:, 0] == columns[-1, 0])]
    return float(np.average(late[:, 1], weights=late[:, 2]))


def _results(summary: Record) -> Record:
    """What a summary has by name. A function's figures are there even if null, as when its loss ended as NaN."""
    own = {key: value for key, value in summary.items() if key not in ("figures", "format")}
    numbers = {key: value for key, value in by_dotted_key(own).items() if _number(value) is not None}
    return numbers | (summary.get("figures") or {})


def score_of(name: str, summary: Record, rows: Sequence[Record]) -> float | None:
    """The summary's value of that name, or else the log's mean over the last tenth of the run."""
    if name in (results := _results(summary)):
        return _number(results[name])
    return _late_mean(_columns(rows, name), summary.get("steps") or 0)


def _config(folder: TrialFolder, name: str) -> dict[str, Any]:
    """Filling in defaults keeps runs of two releases together. What is no valid config is taken as it is."""
    file = folder.path / "config.yaml"
    with contextlib.suppress(ValueError):
        valid = folder.config() if file.exists() else loading.validate(yaml_reader.read(folder.config_file), name)
        return valid.model_dump(mode="json")
    config = yaml_reader.read(file if file.exists() else folder.config_file)
    if not isinstance(config, dict):
        raise ValueError("its config holds no keys")
    return config


def _read(folder: TrialFolder, name: str, entry: dict[str, Any], score: str | None) -> Run:
    config, summary, status = _config(folder, name), folder.summary() or {}, folder.status()
    rows, time = folder.rows(), summary.get("time") or {}
    steps, returns = int(summary.get("steps") or status.steps), _columns(rows, "return_mean")
    function = labels.show(config["function"]) if "function" in config else None
    logged = {key: None for row in rows for key, value in row.items() if isinstance(value, int | float)}
    returned = {"eval_return": _number(summary.get("eval_return_mean")), "train_return": _late_mean(returns, steps)}
    return Run(
        name=name,
        folder=folder,
        state=status.state,
        error=status.note,
        function=function,
        seed=config.get("seed"),
        config=dict(config.get("settings") or {}) if function else config,
        swept=entry.get("values", {}),
        ranks=summary.get("ranks", entry.get("ranks")),
        steps=steps,
        returns=returns,
        evaluations=_columns(rows, "eval_return_mean"),
        logged=tuple(logged),
        summarized=tuple(_results(summary)),
        eval_return=returned["eval_return"],
        train_return=returned["train_return"],
        score=returned.get(score, score_of(score, summary, rows)) if score else None,
        steps_per_second=_number(summary.get("steps_per_second")),
        time={activity: _number(time.get(activity)) or 0.0 for activity in ACTIVITIES} if time else {},
        rank_times=read_rank_times(folder.path),
    )
