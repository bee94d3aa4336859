"""Refuses at the start a run that would be killed for memory hours into it."""

import contextlib
import math
import os
import re
from pathlib import Path

#: The bytes that a sweep allows a trial. Its neighbours fill their replays later, so free memory would mislead.
SHARE = "ACCEL_OPT_MEMORY_SHARE"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> float:
    """What the system can still give, within this process's control groups. Infinite where unknown."""
    limits = [math.inf]
    files = list(map(Path, _CGROUP_LIMITS))
    with contextlib.suppress(OSError):
        limits += [int(kb) * 1024 for kb in re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())]
        for group in re.findall(r"^0::/(.+)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            files += ["/sys/fs/cgroup" / folder / "memory.max" for folder in (Path(group), *Path(group).parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def require_memory(needed: int, what: str, fix: str) -> None:
    available, share = available_bytes(), float(os.environ.get(SHARE, math.inf))
    if needed > min(available, share):
        sharing = f"where the sweep gives a trial {share / 1e9:.1f} GB. Raise cores_per_rank to run fewer at once"
        has = f"which has {available / 1e9:.1f} GB" if needed > available else sharing
        raise MemoryError(f"{what} needs {needed / 1e9:.1f} GB on this node, {has}. {fix}")
