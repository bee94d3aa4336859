"""Ends the whole job when one rank fails, and leaves nothing behind."""

import atexit
import contextlib
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from sync.waiting import Watch

# Open MPI's launcher removes its own, and complains if they are gone.
_SEGMENTS = re.compile(r"/dev/shm/mpich_\S+$", re.MULTILINE)

_exit_codes: list[Any] = []


class _Exit(SystemExit):
    """Lets exit handlers learn the status, which Python does not tell them."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        if sys._getframe().f_back is None:  # The interpreter is asking: nobody caught this.
            _exit_codes.append(self.args[0])
        return self.args[0]


def abort(mpi: Any, reason: str, status: int) -> None:
    sys.stdout.flush()
    sys.stderr.write(f"accel-opt: rank {mpi.COMM_WORLD.rank} {reason}; ending the job.\n")
    sys.stderr.flush()
    time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
    mpi.COMM_WORLD.Abort(status)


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


def unlink_mpi_segments() -> None:
    """Unlink MPICH's files in /dev/shm, which a killed job would leave. All ranks must have mapped them."""
    with contextlib.suppress(OSError):
        for name in set(_SEGMENTS.findall(Path("/proc/self/maps").read_text())):
            Path(name).unlink(missing_ok=True)
