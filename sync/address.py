"""The address at which the other ranks reach rank 0."""

import contextlib
import os
import socket
from typing import Any, Protocol

LOOPBACK = "127.0.0.1"


class Ranks(Protocol):
    """What it takes of the job to agree on an address."""

    rank: int
    size: int

    def gather(self, value: Any, *, name: str) -> list[Any]: ...


def meeting_point(world: Ranks) -> str:
    """Collective. The one IPv4 address at which rank 0 listens."""
    mine = [socket.gethostname(), os.environ.get("ACCEL_OPT_HOST")]
    (first, chosen), *others = world.gather(mine, name="the ranks' hosts")
    if chosen:
        if address := world.gather(None if world.rank else _resolved(chosen), name="rank 0's address")[0]:
            return address
        raise ValueError(f"ACCEL_OPT_HOST must be a name or IPv4 address of rank 0's node, not {chosen!r}.")
    if all(host == first for host, _ in others):
        return LOOPBACK
    # The other nodes are asked, since a node often knows its own name as a loopback address.
    answers = world.gather([] if mine[0] == first else [_resolved(first)], name="rank 0's address")
    found = {address for answer in answers for address in answer}
    if len(found) > 1 or None in found:
        raise ValueError(
            f"The other nodes know no single address for {first}, where rank 0 is, but {sorted(map(str, found))}. "
            "Set ACCEL_OPT_HOST to an address of that node that all can reach."
        )
    return found.pop()


def _resolved(name: str) -> str | None:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(name)
    return None
