"""One process, which steps by itself."""

import dataclasses

from accel_opt.optim.strategies.engine import Engine, Parts, Strategy
from accel_opt.optim.strategies.stepping import StepEngine


@dataclasses.dataclass(frozen=True)
class Single(Strategy):
    """This process steps by itself, whatever other ranks do."""

    def _start(self, parts: Parts) -> Engine:
        return StepEngine(parts, parts.stages())
