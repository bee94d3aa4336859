"""Figures that ranks tell rank 0 now and then, without waiting for it."""

import itertools

import numpy as np

from .job import World

_numbers = itertools.count()


class Bulletin:
    """Each rank's latest vector of ``length`` numbers. Every rank makes its bulletins in the same order."""

    def __init__(self, world: World, length: int) -> None:
        self._world, self._name = world, f"\0bulletin {next(_numbers)}"
        self._latest = np.zeros((world.size, length))

    def tell(self, values: np.ndarray) -> None:
        """They are dropped if rank 0 has yet to take what this rank sent before."""
        self._latest[self._world.rank] = values
        if self._world.rank and not (post := self._world._watch.post).backlog(0):
            post.send(0, self._name, "", self._latest[self._world.rank].view(np.uint8))

    def read(self) -> np.ndarray:
        """For rank 0: a row for each rank, of zeros if nothing has come from it."""
        for rank in range(1, self._world.size):
            post = self._world._watch.post
            post.collect(rank)
            box = post.boxes[rank, self._name]
            while box:
                self._latest[rank] = np.frombuffer(box.popleft()[1].tobytes())
        return self._latest.copy()
