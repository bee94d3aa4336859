"""An ordered one-way link for arrays between two ranks."""

import collections
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from .job import World
from .waiting import RankError

# A sender that is this far ahead of its receiver waits.
_MOST_MESSAGES, _MOST_BYTES = 1024, 2**28

_to_itself: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)


class Link:
    """The two ends find each other by their ranks and the name, so making one is not collective."""

    def __init__(
        self, world: World, dtype: Any, shape: int | Sequence[int], source: int, destination: int, name: str
    ) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype.kind not in "biufc" or not self.dtype.isnative:
            raise TypeError(f"A channel carries booleans or numbers in native byte order, not {self.dtype}.")
        axes: Any = shape if np.iterable(shape) else [shape]
        if not all(isinstance(length, numbers.Integral) and int(length) >= 0 for length in axes):
            raise ValueError(f"A channel's shape must be integers of at least 0, not {shape!r}.")
        for role, rank in (("source", source), ("destination", destination)):
            if not isinstance(rank, int | np.integer) or not 0 <= rank < world.size:
                raise ValueError(f"A channel's {role} must be a rank from 0 to {world.size - 1}, not {rank!r}.")
        if not isinstance(name, str):
            raise TypeError(f"A channel's name must be a string, not {name!r}.")
        self.shape, self.source, self.destination, self.name = (
            tuple(map(int, axes)),
            int(source),
            int(destination),
            name,
        )
        self._world, self._description = world, f"{self.dtype}{self.shape}"

    def __str__(self) -> str:
        return f"channel {self.name!r} from rank {self.source} to rank {self.destination}"

    def require_end(self, rank: int, action: str) -> None:
        if self._world.rank != rank:
            raise RuntimeError(f"rank {self._world.rank} cannot {action} on the {self}.")

    def require_fit(self, dtype: Any, shape: Sequence[int | None]) -> None:
        """Raise unless such an array may be sent. None stands for a length that is not known yet."""
        if np.dtype(dtype) != self.dtype:
            raise TypeError(f"The {self} carries {self.dtype}, not {dtype}. Cast the value first.")
        if len(shape) != len(self.shape) or any(n not in (None, m) for n, m in zip(shape, self.shape, strict=True)):
            raise ValueError(f"The {self} carries shape {self.shape}, not {tuple(shape)}.")

    def send(self, value: Any) -> None:
        self.require_end(self.source, "send")
        array = np.asarray(value, order="C")
        self.require_fit(array.dtype, array.shape)
        data, peer = array.reshape(-1).view(np.uint8), self.destination
        if peer == self.source:
            _to_itself[self.name].append((self._description, data.copy()))
            return
        watch = self._world._watch

        def check() -> None:
            if watch.has_left(peer):
                raise RankError(f"rank {peer} has exited, so nothing can be sent on the {self}.")
            watch.post.collect(peer)  # It may be waiting for room as well.

        def has_room() -> bool:
            return watch.post.backlog(peer) < _MOST_MESSAGES and watch.post.backlog_bytes(peer) < _MOST_BYTES

        if watch.has_left(peer):
            check()
        if not watch.wait(has_room, check):
            raise watch.timed_out(f"a send on the {self}", "The receiver is not taking what was sent before.")
        watch.post.send(peer, self.name, self._description, data)

    def receive(self) -> np.ndarray:
        self.require_end(self.destination, "receive")
        if self.source != self.destination:
            box = self._wait_for_post()
        elif not (box := _to_itself[self.name]):
            raise RankError(f"Nothing was sent on the {self}, and a rank cannot wait for itself.")
        description, data = box.popleft()
        if description != self._description:
            raise RankError(f"The {self} is {description} at the sender, but {self._description} at the receiver.")
        return data.copy().view(self.dtype).reshape(self.shape)

    def _wait_for_post(self) -> collections.deque[Any]:
        watch = self._world._watch
        box = watch.post.boxes[self.source, self.name]

        def arrived() -> bool:
            if not box:
                watch.post.collect(self.source)
            return bool(box)

        def check() -> None:
            if watch.has_posted_its_last(self.source):
                raise RankError(f"rank {self.source} exited while rank {self.destination} waited on the {self}.")

        if not watch.wait(arrived, check):
            raise watch.timed_out(f"a receive on the {self}", "Each receive needs a send under the same name.")
        return box
