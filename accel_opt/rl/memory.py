"""Refuses at the start a run that would be killed for memory, at once or hours into it."""

import contextlib
import itertools
import math
import os
import re
import resource
from pathlib import Path

from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings import AgentSettings
from accel_opt.sync import world

#: The bytes that a sweep allows a trial. Its neighbours fill their replays later, so free memory would mislead.
SHARE = "ACCEL_OPT_MEMORY_SHARE"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> float:
    """What the system can still give, within this process's limit and control groups. Infinite where unknown."""
    own = resource.getrlimit(resource.RLIMIT_DATA)[0]
    limits = [math.inf if own == resource.RLIM_INFINITY else own]
    files = list(map(Path, _CGROUP_LIMITS))
    with contextlib.suppress(OSError):
        limits += [int(kb) * 1024 for kb in re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())]
        for group in re.findall(r"^0::/(.+)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            files += ["/sys/fs/cgroup" / folder / "memory.max" for folder in (Path(group), *Path(group).parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _share() -> float:
    return float(os.environ.get(SHARE, math.inf))


def usable_bytes() -> float:
    return min(available_bytes(), _share())


def require_memory(needed: float, what: str, fix: str) -> None:
    available, share = available_bytes(), _share()
    if needed > min(available, share):
        sharing = f"where the sweep gives a trial {share / 1e9:.1f} GB. Raise cores_per_rank to run fewer at once"
        has = f"which has {available / 1e9:.1f} GB" if needed > available else sharing
        raise MemoryError(f"{what} needs {needed / 1e9:.1f} GB on this node, {has}. {fix}")


def _widths(settings: AgentSettings, spaces: Spaces) -> list[int]:
    """Of the layers after the convolutions, the output included. A recurrent one is at least as large as three."""
    network = settings.network
    recurrent = [] if network.recurrent == "none" else [network.recurrent_size] * 3
    return [
        *[network.residual_width] * 2 * network.residual_blocks,
        *network.hidden,
        *recurrent,
        spaces.action_size * settings.agent.outputs_per_action,
    ]


def require_room_for_network(settings: AgentSettings, spaces: Spaces, copies: int = 1) -> None:
    """Like the next, it counts only the largest arrays, and before any is made."""
    inputs = (
        math.prod(spaces.observation_shape) if settings.network.conv == "none" and not settings.network.builder else 1
    )
    weights = sum(a * b for a, b in itertools.pairwise([inputs, *_widths(settings, spaces)]))
    # Four float32: a parameter, its gradient, the rule's state, and its like in a second tower or a target network.
    fix = "Lower network.hidden, network.recurrent_size, network.residual_width or network.residual_blocks."
    require_memory(16 * weights * copies, "The network", fix)


def require_room_for_round(settings: AgentSettings, spaces: Spaces, n_envs: int) -> None:
    require_room_for_network(settings, spaces, world().local_size)
    size, share = settings.agent.round_size(settings.env.count), n_envs / settings.env.count
    step = 2 * math.prod(spaces.observation_shape) * (1 if spaces.observation_dtype == "uint8" else 4) + 32
    kept = sum(_widths(settings, spaces) if settings.network.backprop == "plain" else settings.network.hidden)
    needed = share * (size.steps * step + size.other_bytes + 4 * size.rows * kept)
    require_memory(needed * world().local_size, "A round", f"Lower {size.keys}.")
