"""``Channel``: tensors from one rank to another, from Python or inside a compiled function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.sync import world
from accel_opt.sync.link import Link


class Channel:
    """An ordered one-way link for tensors of one dtype and shape.

    The two ranks each make one with the same arguments. ``name`` tells apart the channels between them.
    Either end may be Python or a compiled function, whatever the other is.
    """

    def __init__(self, dtype: Any, shape: int | Sequence[int], source: int, destination: int, name: str = "") -> None:
        self._link = Link(world(), dtype, shape, source, destination, name)

    def send(self, array: Any) -> None:
        """Send a copy of ``array``. This waits only if the receiver is far behind."""
        self._link.send(array)

    def receive(self) -> np.ndarray:
        """Wait for the next array."""
        return self._link.receive()

    def graph_send(self, variable: Any) -> Any:
        """A graph variable equal to ``variable``. Each call of a function that uses it sends the value once."""
        from accel_opt.graph import effects, library  # A channel that stays in Python needs no graph library.

        link = self._link
        link.require_end(link.source, "send")
        library.require_variable(variable, "graph_send's argument")
        return effects.Emit(link.send, link.dtype, link.shape, link.require_fit)(variable)

    def graph_receive(self) -> Any:
        """A graph variable. Each call of a function that uses it receives one value for it."""
        from accel_opt.graph import effects

        link = self._link
        link.require_end(link.destination, "receive")
        return effects.Fetch(link.receive, link.dtype, link.shape)()

    def __repr__(self) -> str:
        link = self._link
        return f"Channel({link.dtype.name!r}, {link.shape}, {link.source}, {link.destination}, {link.name!r})"
