"""A run's folder: config.yaml, metrics.jsonl, checkpoints/, best/ and summary.json."""

import contextlib
import glob
import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from accel_opt._atomic import clear_partials, flush_to_disk, write_atomically
from accel_opt.experiment import migrate, yaml_reader
from accel_opt.experiment.checkpoints import Checkpoint, Checkpoints
from accel_opt.experiment.config import Config, ConfigError, InUseError
from accel_opt.experiment.loading import validate
from accel_opt.experiment.locks import Heartbeat, is_locked, try_lock
from accel_opt.experiment.tensorboard_log import TensorboardLog

#: The version of the summary and the metrics. The config and the checkpoints have their own.
FORMAT = 1

BEST = "best"

Record = dict[str, Any]

# The hash of the config, and the number of a second run with it.
_AFTER_THE_NAME = r"-([0-9a-f]{8})(-([2-9]|[1-9][0-9]{1,2}))?"
_FIGURES = ("seconds", "eval_return_mean")


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_figure(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) < 2**63)


def read_row(line: str | bytes) -> Record | None:
    """None for a line of the log that is torn or otherwise damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and _is_count(row.get("steps")) and _is_figure(row.get("return_mean")):
            return row
    return None


class RunFolder:
    """Anyone may read one. Only the process that has claimed it writes the config and the log."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.best, self.lock_file = Checkpoints(path / BEST), path / ".lock"
        self._lock: IO[bytes] | None = None
        self._heartbeat: Heartbeat | None = None
        self._made: list[Path] = []
        self._unwritten = bytearray()
        self._board: TensorboardLog | None = None

    @classmethod
    def claim(cls, out: Path | None, name: str, config: Config, *, fresh: bool = False, absolute: bool = False) -> Self:
        """Lock ``out``; or else a folder for this config under runs/ that is not in use, a new one if ``fresh``.

        If ``absolute``, it is still found after the working folder has changed.
        """
        for path in [out] if out else cls._candidates(name, config, fresh):
            folder = cls(path := path.absolute() if absolute else path)
            try:
                folder._made = [step for step in (path, *path.parents) if not step.exists()]
                path.mkdir(parents=True, exist_ok=True)
                folder._lock = try_lock(folder.lock_file)
            except OSError as error:
                raise ConfigError(f"Cannot write the run to {path}: {error}. Choose another --out.") from None
            try:
                obstacle = folder._obstacle(config, "serve" if name.endswith("-server") else "train")
            except BaseException:
                folder.release()
                raise
            if not obstacle:
                folder._heartbeat = Heartbeat(folder.lock_file)
                return folder
            error_type = ConfigError if folder._lock else InUseError
            folder.release()
        raise error_type(obstacle)

    @classmethod
    def as_begun(cls, out: Path | None, name: str, config: Config) -> Config:
        """``config``, continuing the run that ``claim`` will find for it; if there is one."""
        path = out or next(iter(cls._stored(name, config)), None)
        with contextlib.suppress(ConfigError, OSError):  # ``claim`` reports it.
            return config.continuing(cls(path).config()) if path else config
        return config

    @classmethod
    def _candidates(cls, name: str, config: Config, fresh: bool) -> Iterator[Path]:
        stem = f"runs/{name}-{config.fingerprint()[:8]}"
        yield from () if fresh else cls._stored(name, config)
        paths = (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        yield from (path for path in paths if not (fresh and path.exists()))

    @classmethod
    def _stored(cls, name: str, config: Config) -> list[Path]:
        """The runs under runs/ that have this config. A folder that was renamed is none.

        They are known by their configs, since a folder keeps its name when its config is migrated. This very run comes
        before a shorter one that could be extended.
        """
        found, fingerprint = {}, config.fingerprint()
        for file in sorted(Path().glob(f"runs/{glob.escape(name)}-*/config.yaml")):
            if not (named := re.fullmatch(_AFTER_THE_NAME, file.parent.name.removeprefix(name))):
                continue
            try:
                stored = cls(file.parent).config()
            except (ConfigError, OSError):
                if fingerprint.startswith(named[1]):
                    raise
                continue
            # A run that is named after its config as it stands was given those values, and is no run of ``auto``.
            own = stored.fingerprint()
            if own == (fingerprint if own.startswith(named[1]) else config.continuing(stored).fingerprint()):
                found[file.parent] = stored.total_steps
        return sorted(found, key=lambda path: found[path] != config.total_steps)

    def _obstacle(self, config: Config, command: str) -> str | None:
        if not self._lock:
            return f"{self.path} is in use by a run that is still going. Wait for it, or choose another --out."
        if not (self.path / "config.yaml").exists():
            strays = self.rows() or self.summary() or self.checkpoints.paths()
            return f"{self.path} holds a run's results, but no config.yaml. Choose another --out." if strays else None
        if not (self.path / "metrics.jsonl").exists():
            return f"{self.path} holds a config.yaml that is not a run's, and would lose it. Choose another --out."
        if changes := config.changes_from(self.config()):
            lines = "".join(f"\n  {key}: {old!r} there, {new!r} now" for key, (old, new) in changes.items())
            again = shlex.join(["accel-opt", command, str(self.path / "config.yaml"), "--out", str(self.path)])
            return (
                f"{self.path} holds a run with another config:{lines}\nNothing was changed. Choose another --out, "
                f"or go on with the run as it was: {again}"
            )
        return None

    def release(self) -> None:
        """Unlock it. A folder that was made for a run that never began is removed."""
        if self._board:
            with contextlib.suppress(OSError):  # It is written anew from the log when the run goes on.
                self._board.close()
            self._board = None
        if self._heartbeat:
            self._heartbeat.stop()
        if not self._lock:
            return
        with contextlib.suppress(OSError):
            if not (self.path / "config.yaml").exists():
                self.lock_file.unlink()
                for folder in self._made:
                    folder.rmdir()
        self._lock.close()
        self._lock = None

    def is_running(self) -> bool:
        return is_locked(self.lock_file)

    def config(self) -> Config:
        file = self.path / "config.yaml"
        try:
            return validate(migrate.config(yaml_reader.read(file), served=self._served()), str(file))
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _served(self) -> bool | None:
        """False if the run is known to have had no server: only then does a checkpoint have a rank's part."""
        return False if any(self.checkpoints.folder.glob("step_*/rank_0.safetensors")) else None

    def finished(self, config: Config) -> Record | None:
        """The summary, if nothing is left to do for ``config``."""
        summary = self.summary()
        return summary if summary and summary["status"] == "done" and summary["steps"] >= config.total_steps else None

    def latest_checkpoint(self, config: Config) -> Checkpoint | None:
        """Where to go on from. None if the run may start at the beginning."""
        checkpoint, summary = self.checkpoints.latest(), self.summary()
        file = self.path / "config.yaml"
        if checkpoint and not migrate.belongs_to(checkpoint.manifest, yaml_reader.read(file), config):
            raise ConfigError(f"{self.path}/config.yaml has been edited. Undo that, or choose another --out.")
        if not checkpoint and summary and summary["status"] != "failed" and summary["steps"]:
            raise ConfigError(f"The run in {self.path} cannot go on: its checkpoints are gone. Choose another --out.")
        return checkpoint

    def begin(self, config: Config, steps: int) -> None:
        """Make the folder that of a run at ``steps``. Later rows and bests go, as the run will write them again."""
        clear_partials(self.path)  # First, as they may be what fills the disk.
        self.checkpoints.go_back_to(steps)
        self.best.keep_only(range(steps + 1))
        self.best.go_back_to(steps)
        rows = self.rewind(steps)
        if config.log.tensorboard:
            self._board = TensorboardLog(self.path / "tensorboard", rows)
        write_atomically(self.path / "config.yaml", yaml_reader.dump(config.model_dump()).encode())
        self.checkpoints.folder.mkdir(exist_ok=True)
        (self.path / "summary.json").unlink(missing_ok=True)

    def rewind(self, steps: int) -> list[Record]:
        """Keep only the log's rows up to ``steps``, and return them."""
        rows = [row for row in self.rows() if row["steps"] <= steps]
        self._write_rows(rows)
        return rows

    def _write_rows(self, rows: list[Record]) -> None:
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())

    def log(self, row: Record) -> Record:
        """Returns the row as the log has it."""
        row = _plain(row)
        self._unwritten += json.dumps(row).encode() + b"\n"
        with contextlib.suppress(OSError):  # On a full disk the rows wait, and the next save reports it.
            self._append()
            if self._board:
                self._board.add(row)
        return row

    def lacks(self, steps: int, name: str) -> bool:
        """Whether the last row is of these steps, and is without that figure."""
        return any(row["steps"] == steps and name not in row for row in self.rows()[-1:])

    def amend(self, steps: int, figures: Record) -> None:
        """Give the last row figures that it lacks."""
        if all(self.lacks(steps, name) for name in figures):
            *rows, last = self.rows()
            with contextlib.suppress(OSError):
                self._write_rows([*rows, last | _plain(figures)])
                if self._board:
                    self._board.add({"steps": steps} | _plain(figures))

    def _append(self) -> None:
        with (self.path / "metrics.jsonl").open("ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]

    def flush_log(self) -> None:
        """Before a checkpoint, since the rows up to it will not be written again."""
        self._append()
        flush_to_disk(self.path / "metrics.jsonl")

    def rows(self) -> list[Record]:
        """The log, without any line that a kill has torn."""
        return list(self._rows()) if (self.path / "metrics.jsonl").exists() else []

    def _rows(self) -> Iterator[Record]:
        with (self.path / "metrics.jsonl").open("rb") as file:
            yield from filter(None, map(read_row, file))

    def summary(self) -> Record | None:
        """None while the run is going, after it was killed, and if the file is damaged."""
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        if not isinstance(summary, dict) or "status" not in summary:
            return None
        if summary.get("format", FORMAT) != FORMAT:
            raise ConfigError(f"{self.path} has format {summary['format']}; this release reads {FORMAT}. Upgrade it.")
        summary = {"steps": 0, "seconds": 0.0, "eval_return_mean": None} | migrate.summary(summary)
        figures = summary["seconds"] is not None and all(map(_is_figure, map(summary.get, _FIGURES)))
        texts = all(isinstance(summary.get(key, ""), str) for key in ("status", "error"))
        return summary if _is_count(summary["steps"]) and figures and texts else None

    def stamped(self, summary: Record) -> Record:
        """As the file has it."""
        return {"format": FORMAT} | _plain(summary) | {"folder": str(self.path.absolute())}

    def write_summary(self, summary: Record) -> None:
        write_atomically(self.path / "summary.json", (json.dumps(self.stamped(summary), indent=2) + "\n").encode())
