"""A flag that any rank can set for all, without waiting for any."""

import itertools

import numpy as np

from .job import World

_numbers = itertools.count()


class Flag:
    """Every rank makes its flags in the same order."""

    def __init__(self, world: World) -> None:
        self._world, self._name, self._set = world, f"\0flag {next(_numbers)}", False
        self._others = [rank for rank in range(world.size) if rank != world.rank]

    def set(self) -> None:
        for rank in () if self._set else self._others:
            self._world._watch.post.send(rank, self._name, "", np.zeros(0, np.uint8))
        self._set = True

    def is_set(self) -> bool:
        if self._others and not self._set:
            post = self._world._watch.post
            post.collect()
            self._set = any(post.boxes.get((rank, self._name)) for rank in self._others)
        return self._set
