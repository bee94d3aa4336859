"""Ends the whole job when one rank fails, and leaves nothing behind."""

import atexit
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from . import sentry
from .waiting import Watch, start_up_seconds

_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.

_exit_codes: list[Any] = []


class _Exit(SystemExit):
    """Lets exit handlers learn the status, which Python does not tell them."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        if sys._getframe().f_back is None:  # The interpreter is asking: nobody caught this.
            _exit_codes.append(self.args[0])
        return self.args[0]


def say_last(message: str) -> None:
    """Before an end that skips Python's own. Output that has nowhere to go must not stop that end."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"accel-opt: {message}\n")):
        with contextlib.suppress(OSError, ValueError):
            stream.write(text)
            stream.flush()
    time.sleep(0.2)  # The launcher drops output that it has not yet passed on.


def abort(mpi: Any, reason: str, status: int) -> None:
    say_last(f"rank {mpi.COMM_WORLD.rank} {reason}; ending the job.")
    mpi.COMM_WORLD.Abort(status)


@contextlib.contextmanager
def bounded_start() -> Iterator[None]:
    """Around MPI's start, whose calls block until every rank has made them. The launcher ends the other ranks."""
    command = [sys.executable, "-I", "-S", sentry.__file__, str(os.getpid()), str(start_up_seconds())]
    # In a session of its own, it outlives the launcher's kill.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        yield
        process.communicate(b".")


def bound_the_exit() -> None:
    """For a program whose ranks all end now. At exit they wait for each other, in the end where no Python runs."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(start_up_seconds(), 1e8))


def install_hooks(mpi: Any, watch: Watch) -> None:
    """From now on, an uncaught exception or a non-zero ``sys.exit`` on this rank ends every rank."""
    # Exit handlers run last to first, and JAX's waits for the other ranks of a mesh. Ours must run before it.
    import jax  # noqa: F401

    show_exception = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show_exception(kind, error, traceback)
        if not mpi.Is_finalized():
            abort(mpi, f"raised {kind.__name__}: {str(error).rstrip('.')}", 1)

    def exit_and_tell(status: Any = None, /) -> NoReturn:
        raise (_Exit if threading.current_thread() is threading.main_thread() else SystemExit)(status)

    def on_exit() -> None:
        if mpi.Is_finalized():
            return
        if _exit_codes and (code := _exit_codes[-1]):
            abort(mpi, f"exited with status {code!r}", code if isinstance(code, int) else 1)
        watch.say_goodbye()

    sys.excepthook, sys.exit = on_exception, exit_and_tell
    atexit.register(on_exit)


def signal_when_orphaned(number: int, parent: int) -> None:
    """Have this process get a signal when ``parent`` dies, however it does. If it has died already, end now."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
        if os.getppid() != parent and not _is_alive(parent):
            os._exit(1)


def _is_alive(pid: int) -> bool:
    """A wrapper around the interpreter may stand between a process and the one that started it."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def unlink_mpi_segments() -> None:
    """Unlink MPICH's files in /dev/shm, which a killed job would leave. All ranks must have mapped them."""
    sentry.unlink(sentry.mpi_segments(os.getpid()))
