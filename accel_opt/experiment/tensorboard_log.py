"""The rows of the log again, as TensorBoard scalars."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel_opt.experiment.config import ConfigError


class TensorboardLog:
    """Starts anew from ``rows``, so that a resumed run shows no step twice."""

    def __init__(self, folder: Path, rows: Iterable[dict[str, Any]]) -> None:
        try:
            from tensorboard.summary import Writer  # type: ignore[import-untyped]
        except ImportError as error:
            raise ConfigError(f"log.tensorboard needs the extra `tensorboard` ({error}).") from error
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = Writer(str(folder))
        for row in rows:
            self._write(row)

    def _write(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "steps" and value is not None:
                self._writer.add_scalar(name, value, row["steps"])

    def add(self, row: dict[str, Any]) -> None:
        self._write(row)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
