"""The ranks that learn in step with this one, and how they divide the work."""

import dataclasses
from typing import Any

from accel_opt.sync import World


@dataclasses.dataclass(frozen=True)
class Group:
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

    def shares(self, count: int) -> list[int]:
        """How many of them each member has."""
        return [count * (member + 1) // self.size - count * member // self.size for member in range(self.size)]

    def gather(self, value: Any, name: str) -> list[Any]:
        """Every member's value, which must fit JSON."""
        return self.world.gather(value, name=name) if self.world and self.size > 1 else [value]
