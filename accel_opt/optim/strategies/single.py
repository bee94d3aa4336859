"""One process, which steps by itself."""

import dataclasses

from accel_opt import _checks
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy
from accel_opt.optim.strategies.stepping import StepEngine
from accel_opt.sync.collectives.local import LocalCollectives, local_devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Single(Strategy):
    """This process steps by itself, whatever other ranks do.

    Args:
        devices: So many of this process's devices share each batch, along its first axis. The result is that of one.
    """

    devices: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", _checks.count("devices", self.devices))

    def _start(self, parts: Parts) -> Engine:
        if self.devices == 1:
            return StepEngine(parts, parts.stages())
        ranks = LocalCollectives(parts.objective.layout.size, local_devices(parts.world.device, self.devices))
        stages = parts.stages(ranks)
        if any(computation.calls_python for computation in stages.computations):
            raise ValueError("A channel's ops cannot run within a step on several devices. Leave devices at 1.")
        engine = StepEngine(parts, stages)
        engine.description = f"xla: {self.devices} devices of this process share each batch"
        return engine
