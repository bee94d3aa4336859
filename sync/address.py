"""The address at which the other ranks reach rank 0."""

import os
import socket
from collections.abc import Mapping, Sequence


def meeting_point(hosts: Sequence[str], environ: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """Where rank 0 listens, and the name by which the ranks on ``hosts`` reach it."""
    if chosen := environ.get("ACCEL_OPT_HOST"):
        try:
            address = socket.gethostbyname(chosen)
        except OSError as error:
            raise ValueError(
                f"ACCEL_OPT_HOST must be a name or IPv4 address of rank 0's node, not {chosen!r}."
            ) from error
        return address, address
    return ("127.0.0.1", "127.0.0.1") if len(set(hosts)) == 1 else ("*", hosts[0])
