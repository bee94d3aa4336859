"""Lends this machine's cores and GPUs to trials."""

import dataclasses
import importlib.util
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from accel_opt.rl.memory import available_bytes
from accel_opt.sync import placement


@dataclasses.dataclass(frozen=True)
class Lease:
    cores: tuple[int, ...]
    gpus: tuple[str, ...] = ()
    #: The part of a GPU that each rank may fill, where other trials use the same GPU.
    gpu_share: float | None = None
    #: Its part of the machine's memory, in bytes.
    memory: float = math.inf


class Machine:
    def __init__(
        self, cores: Sequence[int], gpus: Sequence[str] = (), trials_per_gpu: int = 1, memory: float = math.inf
    ) -> None:
        self.cores, self.gpus = list(cores), list(gpus)
        self._trials_per_gpu, self._memory = trials_per_gpu, memory
        self._leases: list[Lease] = []

    @classmethod
    def here(cls, trials_per_gpu: int) -> Self:
        # Without JAX's plugin for them, GPUs would only limit how many trials run on the CPU.
        gpus = placement.visible_gpus() if importlib.util.find_spec("jax_plugins") else []
        return cls(_idlest_first(placement.allowed_cores()), gpus, trials_per_gpu, available_bytes())

    @property
    def full(self) -> bool:
        return sum(len(lease.cores) for lease in self._leases) == len(self.cores)

    @property
    def gpu_slots(self) -> int:
        """How many processes can have a GPU at a time."""
        return min(len(self.gpus) * self._trials_per_gpu, len(self.cores))

    def lend(self, cores: int, gpus: int, trials: int = 1) -> Lease | None:
        """For one of ``trials`` that have yet to finish. None if too little is free.

        Whoever asks for more than there is gets all of it, for the ranks to share.
        """
        n_cores, n_gpus = min(cores, len(self.cores)), min(gpus, len(self.gpus))
        taken = {core for lease in self._leases for core in lease.cores}
        users = {gpu: sum(gpu in lease.gpus for lease in self._leases) for gpu in self.gpus}
        free_cores = [core for core in self.cores if core not in taken]
        free_gpus = sorted((gpu for gpu in users if users[gpu] < self._trials_per_gpu), key=users.__getitem__)
        if len(free_cores) < n_cores or len(free_gpus) < n_gpus:
            return None
        share = None
        if n_gpus and self._trials_per_gpu > 1:
            share = 1 / (self._trials_per_gpu * math.ceil(gpus / n_gpus))
        at_once = min(trials, len(self.cores) // n_cores)
        if n_gpus:
            at_once = min(at_once, len(self.gpus) * self._trials_per_gpu // n_gpus)
        memory = self._memory / at_once
        self._leases.append(Lease(tuple(sorted(free_cores[:n_cores])), tuple(free_gpus[:n_gpus]), share, memory))
        return self._leases[-1]

    def take_back(self, lease: Lease) -> None:
        self._leases.remove(lease)


def _idlest_first(cores: list[int]) -> list[int]:
    """Or else two small sweeps on one large machine would both crowd its first cores."""

    def idle_ticks() -> dict[int, int]:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        return {int(row[0][3:]): int(row[4]) for row in rows if row[0].startswith("cpu") and row[0] != "cpu"}

    try:
        before = idle_ticks()
        time.sleep(0.1)
        after = idle_ticks()
        return sorted(cores, key=lambda core: after[core] - before[core] < 5)
    except (OSError, KeyError):
        return cores
