"""The options of synchronous training, and the choices that they leave open."""

import dataclasses
from typing import Literal

from accel_opt import _checks, _native
from accel_opt.optim.stages import NOTE_LENGTH
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy, logger
from accel_opt.optim.strategies.mesh_engine import MeshEngine
from accel_opt.optim.strategies.starting import start_from_rank_0
from accel_opt.optim.strategies.sync_engine import SyncEngine
from accel_opt.sync import World
from accel_opt.sync.allreduce import HOST_TRANSPORTS
from accel_opt.sync.collectives import Collectives, native
from accel_opt.sync.collectives.devices import DeviceCollectives
from accel_opt.sync.collectives.host import HostCollectives

TRANSPORTS = ("auto", "xla", "host", *HOST_TRANSPORTS)

_ROUTES = {
    "shared_memory": "a shared-memory window",
    "hierarchical": "a shared-memory window on each node and MPI between them",
    "mpi": "MPI messages",
}

# Sharding pays once the update that it spares a rank costs more than two further rounds of waiting. On CPU,
# benchmarks/allreduce.py shows where that is. On GPU it follows from the model in docs/gpus.md.
_SPARED_ON_CPU = 200_000
_SPARED_ON_GPU = 4_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sync(Strategy):
    """Ranks average their gradients, each by its weight, and clip and apply the mean.

    Args:
        transport: "xla" sums on the devices, within the compiled step. "shared_memory", "hierarchical" and "mpi"
            go through host memory, and "host" is the best of those. "auto" is "xla" if each rank has its own GPU.
        sharded: Whether each rank updates only its own chunk of the vector, and holds only that chunk's rule state.
            None: where that is faster.
        wire_dtype: "bfloat16" rounds the gradients that ranks send each other, and adds what was lost to the next.
        accumulate: So many calls of ``optimize``, or PPO minibatches, make one update, by their weighted mean.
        check_every: The ranks compare their parameters once in so many updates. None: never.
    """

    transport: str = "auto"
    sharded: bool | None = None
    wire_dtype: Literal["bfloat16"] | None = None
    accumulate: int = 1
    check_every: int | None = 1000

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORTS:
            raise ValueError(_checks.unknown("transport", self.transport, TRANSPORTS))
        if not isinstance(self.sharded, bool | None):
            raise ValueError(f"sharded must be True, False, or None to choose by speed, not {self.sharded!r}.")
        if self.wire_dtype not in (None, "bfloat16"):
            raise ValueError(
                f"wire_dtype must be 'bfloat16', or None for the parameters' own, not {self.wire_dtype!r}."
            )
        object.__setattr__(self, "accumulate", _checks.count("accumulate", self.accumulate))
        if self.check_every is not None:
            object.__setattr__(self, "check_every", _checks.count("check_every", self.check_every))

    def _prepare(self, world: World) -> None:
        if self.transport == "xla":
            world.start_mesh()

    def _start(self, parts: Parts) -> Engine:
        world, rule = parts.world, parts.update.rule
        on_gpu = world.device.platform != "cpu"
        calls_python = any(c.calls_python for c in [*parts.objective.computations, *rule.computations])
        world.require_same(repr(self), name="the options of sync")
        world.require_same(world.device.platform, name="the kind of device")
        start_from_rank_0(parts)
        world.require_same(parts.update.description, name="the update rule and clipping")
        calls_python = any(world.gather(calls_python, name="the choice of a transport"))
        if self.sharded and not rule.elementwise:
            raise ValueError(
                f"The rule {rule.name} needs the whole gradient, so it cannot be sharded. "
                "Leave sharded out, or use an elementwise built-in rule."
            )
        if self.accumulate > 1 and rule.observed_size:
            raise ValueError(f"The rule {rule.name} needs the loss of one batch, so it cannot run with accumulate.")
        if self.transport == "xla" and calls_python:
            raise ValueError("A channel's ops cannot run within a step under transport='xla'. Use 'host'.")

        no_nccl = world._no_nccl if on_gpu else None
        if self.transport == "xla" and no_nccl:
            raise ValueError(f"NCCL needs a whole GPU for each rank, but {no_nccl}. Use transport='host'.")

        obstacle = "the step uses a channel" if calls_python else no_nccl or world._no_mesh
        on_mesh = uses_xla(self.transport, on_gpu=on_gpu, obstacle=obstacle)
        sharded = self.sharded
        if sharded is None:
            stateful = rule.elementwise and rule.name != "sgd"
            size = parts.objective.layout.size
            sharded = stateful and sharding_pays(size, world.size, on_gpu=on_gpu, on_mesh=on_mesh)
        ranks, route = self._collectives(parts, on_mesh)
        notes = [route, f"update sharded {world.size} ways" if sharded else "update replicated"]
        if self.wire_dtype:
            notes.append("bfloat16 on the wire" if ranks.rounds else "no wire to round")
        if self.accumulate > 1:
            notes.append(f"{self.accumulate} gradients per update")
        rounded_for = [world.rank]
        if isinstance(ranks, HostCollectives) and ranks.kind == "hierarchical":  # A node's first rank rounds for it.
            rounded_for = next((node for node in world._nodes if node[0] == world.rank), [])
        stages = parts.stages(ranks, sharded=sharded, accumulate=self.accumulate)
        engine = (MeshEngine if on_mesh and world.size > 1 else SyncEngine)(
            parts, stages, self.check_every, rounded_for
        )
        engine.description = ", ".join(notes)
        if on_gpu and obstacle and self.transport == "auto":
            engine.description += f" (not NCCL: {obstacle})"
        if world.rank == 0:
            logger.info("Transport: %s", engine.description)
        return engine

    def _collectives(self, parts: Parts, on_mesh: bool) -> tuple[Collectives, str]:
        """The ranks' collectives, and a line on how they travel."""
        world, layout = parts.world, parts.objective.layout
        on_gpu, rounded, note_length = (
            world.device.platform != "cpu",
            bool(self.wire_dtype),
            NOTE_LENGTH + len(layout.spans),
        )
        if on_mesh:
            route = f"xla: {'NCCL' if on_gpu else 'gloo'} collectives within the compiled step"
            return DeviceCollectives(world, layout.size, layout.dtype, rounded=rounded, note_length=note_length), route
        if world.size == 1:
            return Collectives(layout.size), f"shared_memory: {_ROUTES['shared_memory']}"
        by_window = self.transport in ("auto", "host", "shared_memory")
        if by_window and native.can_serve(world, layout.size, layout.dtype, _native.load):
            route = f"shared_memory: {_ROUTES['shared_memory']}, in native code"
            return native.NativeCollectives(world, layout.size, layout.dtype), route
        transport = "auto" if self.transport == "host" else self.transport
        ranks = HostCollectives(
            world, layout.size, layout.dtype, transport=transport, rounded=rounded, note_length=note_length
        )
        return ranks, f"{ranks.kind}: {'staged through the host to ' if on_gpu else ''}{_ROUTES[ranks.kind]}"


def uses_xla(transport: str, *, on_gpu: bool, obstacle: str | None) -> bool:
    """On CPU, XLA's collectives are several times slower than the others, and so are never chosen."""
    return transport == "xla" or (transport == "auto" and on_gpu and obstacle is None)


def sharding_pays(size: int, ranks: int, *, on_gpu: bool, on_mesh: bool) -> bool:
    """Through host memory it never does for a GPU, whose chunk would have to cross the bus twice more."""
    spared = size - size // ranks
    return on_mesh and spared >= _SPARED_ON_GPU if on_gpu else spared >= _SPARED_ON_CPU
