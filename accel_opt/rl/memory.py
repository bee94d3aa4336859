"""Refuses at the start a run that would be killed for memory hours into it."""

import contextlib
import math
import re
from pathlib import Path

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


def require_memory(needed: int, what: str, mend: str) -> None:
    available = available_bytes()
    if needed > available:
        raise MemoryError(
            f"{what} needs {needed / 1e9:.1f} GB on this node, which has {available / 1e9:.1f} GB. {mend}"
        )
