"""Puts a report's files in place of those of the report before, and leaves every other file alone."""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from accel_opt._atomic import write_atomically
from accel_opt.experiment.config import ConfigError

PAGE = "report.html"
#: By name, the hashes that a file may have if a report wrote it and nobody has changed it since.
_RECORD = ".report-files.json"
# What reports wrote before they kept that record.
_UNRECORDED = ("ranking", "curves", "evaluation", "figures", "time", "ranks", "runs")
_PAGES_MARK = b": accel-opt report</title>"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _content(path: Path) -> bytes | None:
    """None for anything but a plain file, which is all that a report writes."""
    return path.read_bytes() if path.is_file() and not path.is_symlink() else None


def _unrecorded(folder: Path, page: bytes) -> dict[str, list[str]]:
    """The files that go with a report's page: the pictures that it embeds, and tables that begin as ours do."""
    known = {}
    for stem in _UNRECORDED:
        if (png := _content(folder / f"{stem}.png")) and base64.b64encode(png) in page:
            known[f"{stem}.png"] = [_hash(png)]
        if (table := _content(folder / f"{stem}.csv")) and table.startswith((b"env,label,", b"env,place,")):
            known[f"{stem}.csv"] = [_hash(table)]
    return known


def _written_before(folder: Path) -> dict[str, str]:
    """The hashes of the files that are still as a report wrote them."""
    page = _content(folder / PAGE) or b""
    try:
        known = {name: list(hashes) for name, hashes in json.loads((folder / _RECORD).read_bytes()).items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        known = _unrecorded(folder, page) if _PAGES_MARK in page else {}
    if _PAGES_MARK in page:  # Whichever release wrote it.
        known[PAGE] = [_hash(page)]
    contents = ((path.name, _content(path)) for path in folder.iterdir() if path.name in known)
    hashes = {name: _hash(data) for name, data in contents if data is not None}
    return {name: digest for name, digest in hashes.items() if digest in known[name]}


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write the report into {folder}: {error.strerror}. Link to it from a folder that you can write to, "
            "and report on that."
        ) from None


def users_files(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """Those of the names under which the folder has something that no report wrote, or that was changed since."""
    with _writing(folder):
        present = {name for name in files if os.path.lexists(folder / name)} - _written_before(folder).keys()
        return [name for name, data in files.items() if name in present and _content(folder / name) != data]


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Raises ConfigError, and changes nothing, if one of them is among ``users_files``."""
    if taken := users_files(folder, files):
        raise ConfigError(f"{folder / taken[0]} is not a report's, and would be lost. Rename it, or move it.")
    with _writing(folder):
        before = _written_before(folder)
        for name in before.keys() - files.keys():
            (folder / name).unlink(missing_ok=True)  # It would show runs that are gone, or an earlier choice.
        # With the old hashes too, so that after a kill from here on every file is still known as a report's.
        record = {name: [_hash(data), before.get(name)] for name, data in files.items()}
        write_atomically(folder / _RECORD, json.dumps(record).encode())
        for name, data in files.items():
            if before.get(name) != record[name][0]:
                write_atomically(folder / name, data)
