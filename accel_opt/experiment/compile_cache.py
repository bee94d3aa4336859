"""Keeps compiled programs between runs, so that a run or a sweep's trial starts sooner."""

import contextlib
import functools
import hashlib
import importlib
import os
import platform
import re
import secrets
import stat
import zlib
from pathlib import Path
from typing import Any

import jax

_MOST_BYTES = 256 << 20


def _processor() -> str:
    """Nodes may share a home folder, and one node's machine code may not run on another."""
    with contextlib.suppress(OSError):
        if flags := re.search(r"^(flags|Features)\s*:.*$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return flags[0]
    return platform.machine()


def private_folder() -> Path | None:
    """The cache is code that will run, so nobody else may be able to write to it. None if there is no such place."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-opt"
        folder = home / f"xla-{hashlib.sha256(_processor().encode()).hexdigest()[:12]}"
        for path in (home, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
            if path.stat().st_uid != os.geteuid() or path.stat().st_mode & 0o022:
                return None
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


class Programs:
    """A folder of compiled programs that many processes use at once, and any of which may be killed.

    It stands in for JAX's own, which writes in place and never replaces a torn entry, and with a size limit takes
    a lock and reads the whole folder for every write. Here an entry opens with a checksum, and its file's time is
    that of its last use.
    """

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self._path, self._most_bytes = folder, most_bytes  # JAX reads `_path`.
        #: What may be written before the folder is measured again.
        self._room = 0

    def get(self, key: str) -> bytes | None:
        file = self._path / f"{key}.program"
        try:
            entry = file.read_bytes()
        except OSError:
            return None
        if entry[:4] != _checksum(program := entry[4:]) or not program:
            return None  # It is compiled again, and `put` replaces it.
        with contextlib.suppress(OSError):
            os.utime(file)
        return program

    def put(self, key: str, program: bytes) -> None:
        """On a full disk it does nothing."""
        if (size := 4 + len(program)) > self._most_bytes:
            return
        partial = self._path / f".{secrets.token_hex(8)}.partial"
        with contextlib.suppress(OSError):
            if size > self._room:
                self._make_room(max(size, self._most_bytes // 8))
            self._room -= size
            try:
                partial.write_bytes(_checksum(program) + program)
                partial.replace(self._path / f"{key}.program")
            finally:
                partial.unlink(missing_ok=True)

    def _make_room(self, room: int) -> None:
        """Remove the files that have been unused for longest, including any that a kill has left."""
        files = []
        for path in self._path.iterdir():
            with contextlib.suppress(OSError):  # Another process may be doing the same.
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    files.append((status.st_mtime_ns, status.st_size, path))
        taken = room
        for _, size, path in sorted(files, reverse=True):
            if (taken := taken + size) > self._most_bytes:
                path.unlink(missing_ok=True)
        self._room = room


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(4, "little")


@functools.cache
def _stand_in_at(folder: Path) -> bool:
    """Have JAX use ``Programs`` for that folder. It has no public way, so a later release may allow none."""
    try:
        internals: Any = importlib.import_module("jax._src.compilation_cache")
        theirs = internals.get_file_cache
    except (ImportError, AttributeError):
        return False
    internals.get_file_cache = lambda path: (Programs(folder), path) if path == str(folder) else theirs(path)
    return True


def use_compile_cache() -> None:
    """Call it before anything is compiled. A cache that the user has given JAX is left as it is."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR") and (folder := private_folder()) and _stand_in_at(folder):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
