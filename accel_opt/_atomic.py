"""Writing that survives a kill, a full disk or a power cut."""

import contextlib
import os
import secrets
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    """Of a file, or of a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():  # Not every file system can.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, ``path`` is either as it was or complete."""
    # A process id would not tell apart two threads, or two nodes that share the folder.
    partial = path.with_name(f".{path.name}.{secrets.randbits(32)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(folder: Path) -> None:
    """Those that a kill during ``write_atomically`` has left."""
    for partial in folder.glob(".*.[0-9]*.partial"):
        partial.unlink(missing_ok=True)
