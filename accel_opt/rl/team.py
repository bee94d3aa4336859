"""The ranks that learn in step with this one, and how they divide the work and the random streams."""

import dataclasses
import enum
from typing import Any

import numpy as np

from accel_opt.sync import World


class Stream(enum.IntEnum):
    """What a random stream is for."""

    NETWORK = 0
    TRAINING_ENV = 1
    EVALUATION_ENV = 2
    ACTING = 3
    LEARNING = 4
    NOISE = 5
    RESUMED = 6
    GRAD_DROP = 7


def derive_seed(seed: int, stream: Stream, *path: int) -> int:
    """A 31-bit seed. Unlike ``seed + i``, it gives neighbouring runs unrelated streams."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *path)).generate_state(1)[0] >> 1)


@dataclasses.dataclass(frozen=True)
class Team:
    """All ranks of ``world``; or, with None, worker ``number`` by itself."""

    world: World | None
    number: int = 0

    @property
    def size(self) -> int:
        return self.world.size if self.world else 1

    def share(self, count: int) -> range:
        """The global indices of this member's part of ``count`` things. A lone worker has ``count`` of its own."""
        if self.world is None:
            return range(self.number * count, (self.number + 1) * count)
        return range(count * self.number // self.size, count * (self.number + 1) // self.size)

    def gather(self, value: Any, name: str) -> list[Any]:
        return self.world.gather(value, name=name) if self.world and self.size > 1 else [value]
