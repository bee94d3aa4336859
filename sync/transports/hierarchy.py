"""Sums within each node first, so that one vector per node crosses the network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..job import World
from .messages import Messages
from .transport import Transport, chunks
from .window import Window


def spans_by_node(length: int, nodes: Sequence[Sequence[int]]) -> tuple[list[slice], list[slice]]:
    """Each rank's span, and each node's. Those of a node's ranks adjoin, however the ranks are numbered."""
    order = [rank for node in nodes for rank in node]
    spans = dict(zip(order, chunks(length, len(order)), strict=True))
    return [spans[rank] for rank in sorted(order)], [slice(spans[n[0]].start, spans[n[-1]].stop) for n in nodes]


class Hierarchy(Transport):
    """The first rank of each node speaks for it, and works in place on the result in the node's window."""

    def __init__(self, world: World, length: int, dtype: Any, note_length: int, wire: Any, name: str) -> None:
        self._window = Window(world, length, dtype, note_length, name)
        self.spans, of_nodes = spans_by_node(length, world._nodes)
        self._own, self._shared = self.spans[world.rank], self._window.result
        self._chunk, self._network = self._shared[self._own], None
        if world.local_rank == 0:
            self._network = Messages(world._watch, world._leaders, of_nodes, self._shared, wire, name)
            self._of_node, self.residual = of_nodes[world._leaders.rank], self._network.residual
            self._network.on_arrival = self._other_nodes_arrive

    def _other_nodes_arrive(self) -> None:
        """The node meets once more, so that its other ranks too can tell waiting from communication."""
        self._window.meet((), "waiting")

    def total(self, note: Sequence[float]) -> list[float]:
        totals = self._window.total(note)
        return self._window.announce(self._network.total(totals) if self._network else totals)

    def all_reduce(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        totals = self._window.share_sum(vector, scale, note)
        if self._network:
            _, totals = self._network.all_reduce(self._shared, 1, totals)
        else:
            self._other_nodes_arrive()
        return self._shared, self._window.announce(totals)

    def reduce_scatter(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        totals = self._window.share_sum(vector, scale, note)
        if self._network:
            self._shared[self._of_node], totals = self._network.reduce_scatter(self._shared, 1, totals)
        else:
            self._other_nodes_arrive()
        return self._chunk, self._window.announce(totals)

    def all_gather(self, chunk: np.ndarray) -> np.ndarray:
        self._window.share(chunk, self._own)
        if self._network:
            self._network.all_gather(self._shared[self._of_node])
        self._window.announce(())
        return self._shared

    def commit(self) -> None:
        if self._network:
            self._network.commit()

    def close(self) -> None:
        if self._network:
            self._network.close()
