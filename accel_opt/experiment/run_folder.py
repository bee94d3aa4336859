"""A run's folder: config.yaml, metrics.jsonl, checkpoints/ and summary.json."""

import itertools
import json
import math
import os
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import Config, ConfigError

#: The version of the summary, the metrics and the checkpoints. The config has its own.
FORMAT = 1


def write_atomically(path: Path, data: bytes) -> None:
    """After a kill or a full disk, ``path`` is either as it was or complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _plain(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity; they become null."""
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in record.items()}
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, out: Path | None, name: str, config: Config) -> Self:
        """Claim ``out``, or else a new folder under runs/. A folder that holds a run is never written over."""
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for path in [out] if out else (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1)):
            try:
                path.mkdir(parents=True, exist_ok=True)
                with (path / "config.yaml").open("x", encoding="utf-8") as file:
                    file.write(yaml_reader.dump(config.model_dump(mode="json")))
                (path / "checkpoints").mkdir(exist_ok=True)
                (path / "metrics.jsonl").touch()
            except OSError as error:
                if not (isinstance(error, FileExistsError) and path.is_dir()):
                    raise ConfigError(f"Cannot write the run to {path}: {error}. Choose another --out.") from None
            else:
                return cls(path)
        raise ConfigError(f"{out} already holds a run. Choose another --out, or remove it.")

    def log(self, row: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(_plain(row)) + "\n")

    def save_checkpoint(self, steps: int, tensors: dict[str, np.ndarray], keep: int) -> None:
        folder = self.path / "checkpoints"
        data = safetensors.numpy.save(tensors, {"format": str(FORMAT), "steps": str(steps)})
        write_atomically(folder / f"step_{steps:012d}.safetensors", data)
        for old in sorted(folder.glob("step_*.safetensors"))[:-keep]:
            old.unlink()

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | _plain(summary), indent=2) + "\n"
        write_atomically(self.path / "summary.json", text.encode())
