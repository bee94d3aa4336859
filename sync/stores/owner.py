"""The secret by which one user's processes know each other. The first to need it makes it."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zmq.utils import z85

_BYTES = 32


def secret_key(role: str) -> bytes:
    """A CURVE secret key that is the same in all of this user's processes."""
    return z85.encode(hashlib.sha256(_secret() + role.encode()).digest())


def _folders() -> Iterator[Path]:
    # No XDG variable moves it: those often differ between a login shell and a batch job.
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        yield Path.home() / ".accel-opt"
    yield Path(tempfile.gettempdir(), f"accel-opt-{os.geteuid()}")


def _secret() -> bytes:
    failures = []
    for folder in _folders():
        try:
            if not (folder / "secret").exists():
                _create(folder / "secret")
            return _read(folder / "secret")
        except OSError as error:
            failures.append(str(error))
    raise OSError(
        f"There is no private place for the secret that keeps other users from your server ({'; '.join(failures)}). "
        "Set HOME or TMPDIR to a folder of your own, or pass keys."
    )


def _create(file: Path) -> None:
    """It appears whole, and of processes that start together the first wins."""
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_bytes(_BYTES))
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, file)


def _read(file: Path) -> bytes:
    with open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:  # noqa: PTH123
        status = os.fstat(stream.fileno())
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{file} belongs to another user")
        if status.st_mode & 0o077:
            raise ValueError(f"Other users may open {file}, and so reach your servers. Delete it: a new one is made.")
        if status.st_size != _BYTES:
            raise ValueError(f"{file} is damaged. Delete it: a new one is made.")
        return stream.read()
