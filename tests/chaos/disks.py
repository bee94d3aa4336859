"""Two ways to fill a trial's disk and to find its shared memory. Neither touches anything outside the trial."""

import contextlib
import resource
import subprocess
from pathlib import Path

_WRITERS = ("rank", "worker", "server")


class Limited:
    """Needs no privilege. A limit on the size of files stands for a full disk, and segments are seen while mapped."""

    def __init__(self, home):
        self.path, self._seen = home / "disk", set()
        self.path.mkdir()

    def wrap(self, command):
        return command

    @contextlib.contextmanager
    def full(self, processes):
        def limit(size):
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    if process.role in _WRITERS:
                        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, hard))

        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        limit(64)
        try:
            yield lambda: None
        finally:
            limit(soft)

    def observe(self, processes):
        self._seen.update(*(process.segments() for process in processes))

    def segments(self):
        return [path for path in map(Path, self._seen) if path.exists()]

    def close(self):
        for path in self.segments():
            path.unlink()


class Mounted:
    """Needs root. The disk is a small tmpfs that really fills up, and the trial has a /dev/shm of its own."""

    def __init__(self, home):
        self.path, self._shm = home / "disk", home / "shm"
        for path, size in ((self.path, "8m"), (self._shm, "256m")):
            path.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "chaos", path], check=True)

    def wrap(self, command):
        return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"', self._shm, *command]

    @contextlib.contextmanager
    def full(self, processes):
        """Yields a function that takes up whatever room has come free since."""
        ballast = self.path / "ballast"
        with ballast.open("ab", buffering=0) as file:

            def top_up():
                with contextlib.suppress(OSError):
                    while file.write(bytes(2**20)):
                        pass

            top_up()
            try:
                yield top_up
            finally:
                ballast.unlink()

    def observe(self, processes):
        pass

    def segments(self):
        return list(self._shm.iterdir())

    def close(self):
        for path in (self.path, self._shm):
            subprocess.run(["umount", "--lazy", path], check=True)
