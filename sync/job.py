"""The ranks of this job, and the small collectives by which they agree on things."""

import atexit
import functools
import json
import socket
import sys
from typing import Any

import numpy as np

from . import ending, launcher, mesh, placement
from .post import LARGEST_PIECE
from .privacy import private_files, private_mpi
from .timing import Activity
from .waiting import RankError, Watch

# Every message opens with a frame of this size, so ranks that are in different operations find out.
_FRAME = 256


class World:
    """This process's place in the job.

    Attributes:
        rank: Its number, from 0.
        size: The number of ranks.
        local_rank: Its number among the ranks on this node.
        local_size: The number of ranks on this node.
    """

    def __init__(self, mpi: Any = None) -> None:
        self._mpi = mpi
        self._device: Any = None
        self.rank: int = mpi.COMM_WORLD.rank if mpi else 0
        self.size: int = mpi.COMM_WORLD.size if mpi else 1
        self.local_rank, self.local_size = 0, 1
        #: The ranks on each node.
        self._nodes = [[0]]
        #: This node's shared-memory windows, each with a weak reference to its bytes.
        self._windows: list[Any] = []
        #: Why the ranks do not form an XLA mesh, or None if they do. A lone process is one by itself.
        self._no_mesh: str | None = None
        #: Why NCCL cannot join the ranks' GPUs, even in a mesh.
        self._no_nccl: str | None = None
        if mpi:
            with private_files():
                self._watch = Watch(mpi, mpi.COMM_WORLD.Dup())
            ending.install_hooks(mpi, self._watch)
            with private_files():
                self._comm = mpi.COMM_WORLD.Dup()
                self._divide(self._comm.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank))
            ending.unlink_mpi_segments()
        self._place()
        if mpi:
            facts = self.gather(mesh.own_facts(self._gpu), name="the choice of a mesh")
            self._no_mesh, self._no_nccl = mesh.obstacle(facts), mesh.nccl_obstacle(facts)
            if not self._no_mesh:
                mesh.start(self, timeout=self._watch.timeout)

    def _divide(self, node: Any) -> None:
        """Take the ranks of the communicator ``node`` for those that share this one's memory."""
        self._node, self.local_rank, self.local_size = node, node.rank, node.size
        self._leaders = self._comm.Split(self._mpi.UNDEFINED if node.rank else 0, self.rank)
        leaders = self.gather(node.group.Translate_ranks([0], self._comm.group)[0], name="the placement of ranks")
        self._nodes = [[rank for rank, its in enumerate(leaders) if its == one] for one in sorted(set(leaders))]
        self._windows = []

    def _place(self) -> None:
        gpus = placement.identify(placement.visible_gpus(), placement.usable_gpus())
        mine = [socket.gethostname(), placement.allowed_cores(), gpus]
        everyone = self.gather(mine, name="the placement of ranks")
        neighbours = [rank for rank, (host, _, _) in enumerate(everyone) if host == mine[0]]
        position = neighbours.index(self.rank)
        self._gpu = None
        if self.size > 1:
            self._gpu = placement.gpu_for(position, [everyone[rank][2] for rank in neighbours])
            allowed = [everyone[rank][1] for rank in neighbours]
            cores = placement.cores_for(position, allowed, placement.core_locations())
            # On CPU, ranks with unequal numbers of threads could round differently, also on different nodes.
            fewest = min(self.gather(len(cores), name="the placement of ranks"))
            placement.pin(cores if self._gpu else cores[:fewest])
        placement.prepare_jax(self._gpu)

    def start_mesh(self) -> None:
        """Join the ranks' devices for XLA's collectives. Every rank calls it, before JAX computes anything.

        Ranks with a GPU each have done so already.
        """
        if self._no_mesh:
            mesh.start(self, timeout=self._watch.timeout)
            self._no_mesh = None

    @property
    def device(self) -> Any:
        """The JAX device that this rank computes on: its GPU if JAX has one, else the CPU."""
        return self._device or self.use_device("auto")

    def use_device(self, kind: str) -> Any:
        """Choose "auto", "cpu" or "gpu". Call it before anything is compiled."""
        if kind not in ("auto", "cpu", "gpu"):
            raise ValueError(f"The device must be 'auto', 'cpu' or 'gpu', not {kind!r}.")
        self._device = placement.select_device(kind, self._gpu)
        return self._device

    def gather(self, value: Any, *, name: str = "gather") -> list[Any]:
        """Every rank's ``value``, which must fit JSON, in rank order. ``name`` appears in errors."""
        text = json.dumps([name, value], default=lambda item: item.tolist()).encode()
        texts = [text] if self.size == 1 else self._exchange(text, name)
        names, values = zip(*map(json.loads, texts), strict=True)
        for rank, other in enumerate(names):
            if other != name:
                raise RankError(f"rank {self.rank} is in {name} while rank {rank} is in {other}.")
        return list(values)

    def _exchange(self, text: bytes, name: str) -> list[bytes]:
        frames = self._gather_bytes(len(text).to_bytes(8, "little") + text, _FRAME, name)
        lengths = [int.from_bytes(frame[:8], "little") for frame in frames]
        whole = [frame[8:] for frame in frames]
        if max(lengths) > _FRAME - 8:
            whole = self._gather_bytes(text, max(lengths), name)
        return [message[:length] for message, length in zip(whole, lengths, strict=True)]

    def _gather_bytes(self, data: bytes, size: int, name: str) -> list[bytes]:
        sent, received = data[:size].ljust(size), np.empty((self.size, size), np.uint8)
        with Activity("waiting"):
            self._watch.collective(self._comm.Iallgather(sent, received), name)
        return [row.tobytes() for row in received]

    def barrier(self, *, name: str = "barrier") -> None:
        """Wait until every rank is here."""
        self.gather(None, name=name)

    def broadcast(self, array: Any, *, name: str = "broadcast") -> np.ndarray:
        """A copy of rank 0's ``array``. Every rank passes one of the same shape and dtype."""
        array = np.array(array, order="C")
        self.require_same(f"{array.dtype}{array.shape}", name=name)
        if self.size > 1:
            data = array.reshape(-1).view(np.uint8)
            with Activity("communication"):
                for start in range(0, len(data), LARGEST_PIECE):
                    self._watch.collective(self._comm.Ibcast(data[start : start + LARGEST_PIECE]), name)
        return array

    def _stack(self, array: Any, *, name: str) -> np.ndarray:
        """Every rank's ``array``, along a new first axis. All have the same shape and dtype."""
        array = np.array(array, order="C")
        self.require_same(f"{array.dtype}{array.shape}", name=name)
        if self.size == 1:
            return array[None]
        stacked = np.empty((self.size, *array.shape), array.dtype)
        with Activity("communication"):
            self._watch.collective(self._comm.Iallgather(array, stacked), name)
        return stacked

    def require_same(self, value: Any, *, name: str) -> None:
        """Raise ValueError on every rank unless all pass an equal ``value``."""
        first, *others = self.gather(value, name=name)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"The ranks differ in {name}: rank 0 has {first}, rank {rank} has {other}.")

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, local_rank={self.local_rank})"


@functools.cache
def world() -> World:
    """This process's place in the job. Under a launcher the first call starts MPI, so every rank makes it."""
    started = "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized()
    if not (started or launcher.needs_mpi()):
        return World()
    with ending.bounded_start():
        with private_mpi():
            mpi = _start_mpi()
        return World(mpi if mpi.COMM_WORLD.size > 1 else None)


def _start_mpi() -> Any:
    variable, copies = launcher.announced_size() or ("PMIX_RANK", None)
    try:
        from mpi4py import MPI, rc
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"A launcher started this process ({variable} is set), but mpi4py finds no MPI library. "
            "Load your cluster's MPI, or install the extra `mpich`."
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
        if rc.finalize is None:  # Then mpi4py ends MPI only if it started it. This runs after our later exit hooks.
            atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    if MPI.COMM_WORLD.size == 1 and copies and copies > 1:
        raise RuntimeError(
            f"The launcher started {copies} copies ({variable}={copies}), but MPI sees a job of size 1, so each "
            f"would train alone. Use the mpirun that belongs to {MPI.get_vendor()[0]}, the library that mpi4py "
            "loaded; with srun, pass the --mpi option for it (pmi2 or pmix)."
        )
    # XLA's threads run a channel's ops, and a watchdog calls MPI while the main thread is in XLA.
    if MPI.COMM_WORLD.size > 1 and MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise RuntimeError(
            "MPI was started for one thread only, and accel-opt calls it from several in turn. Set "
            "mpi4py.rc.thread_level to 'serialized' or 'multiple' and leave mpi4py.rc.threads on, or use an MPI "
            "library that was built with threads."
        )
    return MPI
