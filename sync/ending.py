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

_exit_codes: list[Any] = []


class _Exit(SystemExit):
    """Lets exit handlers learn the status, which Python does not tell them."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        if sys._getframe().f_back is None:  # The interpreter is asking: nobody caught this.
            _exit_codes.append(self.args[0])
        return self.args[0]


def install_hooks(mpi: Any, watch: Watch) -> None:
    """From now on, an uncaught exception or a non-zero ``sys.exit`` on this rank ends every rank."""
    rank, show_exception = mpi.COMM_WORLD.rank, sys.excepthook

    def abort(reason: str, status: int) -> None:
        sys.stdout.flush()
        sys.stderr.write(f"accel-opt: rank {rank} {reason}; ending the job.\n")
        sys.stderr.flush()
        time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
        mpi.COMM_WORLD.Abort(status)

    def on_exception(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show_exception(kind, error, traceback)
        if not mpi.Is_finalized():
            abort(f"raised {kind.__name__}: {str(error).rstrip('.')}", 1)

    def exit_and_tell(status: Any = None, /) -> NoReturn:
        raise (_Exit if threading.current_thread() is threading.main_thread() else SystemExit)(status)

    def on_exit() -> None:
        if mpi.Is_finalized():
            return
        if _exit_codes and (code := _exit_codes[-1]):
            abort(f"exited with status {code!r}", code if isinstance(code, int) else 1)
        watch.say_goodbye()

    sys.excepthook, sys.exit = on_exception, exit_and_tell
    atexit.register(on_exit)


def unlink_mpi_segments() -> None:
    """Unlink MPICH's files in /dev/shm, which a killed job would leave. All ranks must have mapped them."""
    with contextlib.suppress(OSError):
        for name in set(re.findall(r"/dev/shm/mpich_\S+$", Path("/proc/self/maps").read_text(), re.MULTILINE)):
            Path(name).unlink(missing_ok=True)
