"""A run's checkpoints. Each is a folder of parts and a manifest, and gets its name only when it is complete.

A part is a safetensors file, with whatever is not an array as JSON in its metadata. The manifest has the format,
the steps, the size and SHA-256 of each part, and what the run adds.
"""

import dataclasses
import hashlib
import json
import logging
import math
import shutil
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import safetensors.numpy

from accel_opt._atomic import flush_to_disk
from accel_opt.experiment import migrate
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.stored_array import StoredArray
from accel_opt.rl.group import Group
from accel_opt.rl.state import State
from accel_opt.sync import timing

FORMAT = migrate.FORMATS[-1]
_MANIFEST = "manifest.json"
_MOST_READ_AT_ONCE = 1 << 20
# Any other OSError, such as a lack of permission, says nothing about the checkpoint.
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

logger = logging.getLogger("accel_opt")


class DamagedError(ConfigError):
    """A checkpoint is not as it was written."""


class SaveError(OSError):
    """A checkpoint could not be written."""


class _Placement(pydantic.BaseModel, strict=True, extra="forbid"):
    on_device: bool
    replay_on_host: bool


class _Evaluation(pydantic.BaseModel, strict=True):
    eval_return_mean: float


class _Manifest(pydantic.BaseModel, strict=True):
    """What a run relies on. The seal shows only that the file is as its writer left it."""

    steps: Annotated[int, pydantic.Field(ge=0)]
    ranks: Annotated[int, pydantic.Field(ge=1)]
    time: dict[str, Annotated[float, pydantic.Field(ge=0, lt=1e12)]]
    fingerprint: str
    placement: _Placement
    #: Only a best policy has it.
    eval: _Evaluation | None = None
    parts: dict[Annotated[str, pydantic.Field(pattern=r"^(team|(rank|env)_[0-9]{1,9})$")], Any]


def _check_form(manifest: dict[str, Any], folder: Path) -> None:
    try:
        form = _Manifest.model_validate(manifest)
    except pydantic.ValidationError as error:
        raise ValueError(f"its manifest has no valid {(error.errors()[0]['loc'] or ['key'])[0]}") from None
    if not form.time.keys() <= timing.spent.keys():
        raise ValueError("its manifest has no valid time")
    # Only synchronous runs have more than the group's part.
    ranks, listed = sum(name.startswith("rank_") for name in form.parts), set(form.parts)
    present = {file.stem for file in folder.glob("env_*.safetensors") if file.stem[4:].isdigit()}
    if "team" not in listed or present - listed or ranks != form.ranks * (len(listed) > 1):
        raise ValueError("its manifest does not list its parts")


def _signature(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def _seal(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path, parts: Iterable[str] | None = None) -> Self:
        """Check the manifest, and the named parts or else all."""
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if manifest["sha256"] != _seal(manifest):
                raise ValueError("its manifest has changed")
            if manifest["format"] in migrate.FORMATS:
                manifest = migrate.manifest(manifest)
                _check_form(manifest, path)
                for name in parts or manifest["parts"]:
                    if _signature(path / f"{name}.safetensors") != manifest["parts"][name]:
                        raise ValueError(f"{name}.safetensors has been cut short or changed")
        except (*_MISSING, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"The checkpoint {path} is damaged: {error}.") from None
        if manifest["format"] not in migrate.FORMATS:
            raise ConfigError(f"{path} has format {manifest['format']}; this release reads up to {FORMAT}. Upgrade it.")
        return cls(path, manifest)

    @property
    def steps(self) -> int:
        return self.manifest["steps"]

    def has(self, name: str) -> bool:
        return name in self.manifest["parts"]

    def read(self, name: str) -> State:
        return migrate.part(self.manifest, name, self._read)

    def _read(self, name: str) -> State:
        """A replay may fill most of the memory, so its large arrays are read only as the store takes them in."""
        path = self.path / f"{name}.safetensors"
        with safetensors.safe_open(path, "numpy") as file:
            state = json.loads(file.metadata()["json"])
            for key in file.keys():  # noqa: SIM118
                shape = tuple((tensor := file.get_slice(key)).get_shape())
                if "replay/" in key and math.prod(shape) > _MOST_READ_AT_ONCE:
                    state[key] = StoredArray(path, key, shape, tensor[(slice(1),) * len(shape)].dtype)
                else:
                    state[key] = file.get_tensor(key)
        return state


def steps_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("step_" + "[0-9]" * 14))

    def latest(self, parts: Iterable[str] | None = None) -> Checkpoint | None:
        """The newest that is intact. None if there are none at all."""
        for path in reversed(paths := self.paths()):
            try:
                checkpoint = Checkpoint.open(path, parts)
                if path != self._path(checkpoint.steps):
                    raise DamagedError(f"The checkpoint {path} has the wrong name: it is of step {checkpoint.steps}.")
                return checkpoint
            except DamagedError as error:
                logger.warning("%s", error)
        if paths:
            raise ConfigError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or remove the run's folder to start again."
            )
        return None

    def go_back_to(self, steps: int) -> None:
        """Clear away unfinished saves, and set aside the damaged checkpoints that lie after ``steps``."""
        for leftover in self.folder.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for path in self.paths():
            if path > self._path(steps):
                shutil.rmtree(aside := path.with_name(f"damaged_{path.name}"), ignore_errors=True)
                path.rename(aside)

    def keep_only(self, steps: Container[int]) -> None:
        for path in self.paths():
            if steps_of(path) not in steps:
                _discard(path)

    def _path(self, steps: int) -> Path:
        return self.folder / f"step_{steps:014d}"

    def save(
        self, steps: int, parts: Iterable[tuple[str, State]], notes: State, group: Group, keep: int | None
    ) -> None:
        """Every member calls this with its own parts. If one cannot write, all raise SaveError and nothing changes."""
        path, leads = self._path(steps), group.size == 1 or group.number == 0
        partial = path.with_name(f".{path.name}.partial")
        written = group.gather(_attempt(_write_parts, partial, parts), "the saving of a checkpoint")
        failure = next((f"rank {n}: {result}" for n, result in enumerate(written) if isinstance(result, str)), None)
        if leads and not failure:
            signatures = {name: signature for result in written for name, signature in result.items()}
            manifest = {"format": FORMAT, "steps": steps, **notes, "parts": signatures}
            failure = _attempt(self._commit, partial, path, json.loads(json.dumps(manifest)), keep)
        if leads and failure:
            shutil.rmtree(partial, ignore_errors=True)
        if failure := group.gather(failure, "the naming of a checkpoint")[0]:
            raise SaveError(f"Cannot save {path} ({failure}). The earlier checkpoints are intact.")

    def _commit(self, partial: Path, path: Path, manifest: State, keep: int | None) -> None:
        if missing := [name for name in manifest["parts"] if not (partial / f"{name}.safetensors").exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}: the run's folder must be on a file system that all share")
        (partial / _MANIFEST).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=1) + "\n")
        flush_to_disk(partial / _MANIFEST)
        flush_to_disk(partial)
        if path.exists():
            _discard(path)
        partial.rename(path)
        flush_to_disk(self.folder)
        for old in [other for other in self.paths() if other <= path][:-keep] if keep else ():
            _discard(old)


def _discard(path: Path) -> None:
    """Its name goes first, so that a kill leaves no half of a checkpoint."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")), ignore_errors=True)


def _attempt(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (OSError, safetensors.SafetensorError) as error:
        return str(error)


def _write_parts(folder: Path, parts: Iterable[tuple[str, State]]) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    signatures = {}
    for name, state in parts:
        file = folder / f"{name}.safetensors"
        arrays = {key: np.asarray(value, order="C") for key, value in state.items() if isinstance(value, np.ndarray)}
        rest = {key: value for key, value in state.items() if key not in arrays}
        safetensors.numpy.save_file(arrays, file, {"json": json.dumps(rest)})
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask.
        flush_to_disk(file)
        signatures[name] = _signature(file)
    return signatures
