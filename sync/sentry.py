"""A program that stands by while its parent starts MPI.

MPI's start blocks, with the GIL held, until every rank has come, and meanwhile MPICH has a file in /dev/shm. So only
another process can time that wait out, or clear up after a kill during it. This one imports nothing of ours, to start
in a moment.
"""

import contextlib
import os
import re
import select
import signal
import sys

# Open MPI's launcher removes its own, and complains if they are gone.
_SEGMENTS = re.compile(r"/dev/shm/mpich_\S+$", re.MULTILINE)


def mpi_segments(pid: int) -> set[str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:  # noqa: PTH123
        return set(_SEGMENTS.findall(maps.read()))
    return set()


def unlink(segments: set[str]) -> None:
    for name in segments:
        with contextlib.suppress(OSError):
            os.unlink(name)  # noqa: PTH108


def stand_by(parent: int, seconds: float) -> None:
    """Until the standard input closes. Counting naps leaves out any time for which the job is suspended."""
    segments: set[str] = set()
    waited = 0.0
    while not select.select([0], [], [], nap := min(0.01 + waited / 50, 0.5))[0]:
        segments |= mpi_segments(parent)
        waited += nap
        if waited > seconds:
            with contextlib.suppress(OSError):
                message = f"not every rank started within {seconds:g} s. If one is only slow, raise ACCEL_OPT_TIMEOUT"
                print(f"accel-opt: {message}; ending the job.", file=sys.stderr, flush=True)
            unlink(segments)
            select.select([], [], [], 0.2)  # The launcher drops output that it has not yet passed on.
            os.kill(parent, signal.SIGKILL)
            return
    if not os.read(0, 1):  # The parent has died, or failed.
        unlink(segments)


if __name__ == "__main__":
    stand_by(int(sys.argv[1]), float(sys.argv[2]))
