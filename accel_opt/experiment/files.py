"""Writing that survives a kill, a full disk or a power cut, and a lock that ends with its process."""

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import IO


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
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def try_lock(path: Path) -> IO[bytes] | None:
    """An open file that holds the lock until it is closed, or None if another holds it."""
    file = path.open("ab")
    for _ in range(5):  # `is_locked` holds it for a moment.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
            continue
        except OSError:
            pass  # Some cluster file systems have no locks. That is no reason to refuse a run.
        return file
    file.close()
    return None


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
