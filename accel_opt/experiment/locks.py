"""A folder's lock, which ends with its process and has a pulse."""

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path
from typing import IO, ClassVar

from accel_opt.sync.waiting import Stopwatch, start_up_seconds

_BEAT_SECONDS = 1.0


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


class Heartbeat:
    """Touches a file every second, unless this process is stopped or stuck in a call that holds the GIL.

    One thread serves all, as a process may hold thousands of folders. It ends with the last of them.
    """

    _beating: ClassVar[dict["Heartbeat", Path]] = {}
    _changing = threading.Lock()
    _thread: ClassVar[threading.Thread]
    _stopped: ClassVar[threading.Event]

    def __init__(self, path: Path) -> None:
        with self._changing:
            if not self._beating:
                Heartbeat._stopped = stopped = threading.Event()
                Heartbeat._thread = threading.Thread(None, self._beat, "accel-opt heartbeat", [stopped], daemon=True)
                self._thread.start()
            self._beating[self] = path.absolute()

    @classmethod
    def _beat(cls, stopped: threading.Event) -> None:
        while not stopped.wait(_BEAT_SECONDS):
            for path in cls._beating.copy().values():
                with contextlib.suppress(OSError):
                    os.utime(path)

    def stop(self) -> None:
        with self._changing:
            if self._beating.pop(self, None) and not self._beating:
                self._stopped.set()
                self._thread.join()


class Pulse:
    """Listens for another process's heartbeat. Ask it at least once a second."""

    def __init__(self, path: Path) -> None:
        self._path, self._beat, self._silence = path, 0, Stopwatch()
        self.limit = start_up_seconds()

    def has_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            if (beat := self._path.stat().st_mtime_ns) != self._beat:
                self._beat, self._silence = beat, Stopwatch()
        return self._silence.read() > self.limit
