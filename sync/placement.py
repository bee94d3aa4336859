"""Gives each rank on a node its own cores and its own GPU."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

# JAX's own default share of a GPU's memory.
_MEMORY_FRACTION = 0.75


def cores_for(
    local_rank: int, allowed: Sequence[Sequence[int]], locations: Mapping[int, tuple[int, int]] | None = None
) -> list[int]:
    """One rank's cores, given the set that each rank on its node is allowed.

    Ranks with the same set divide it equally, leaving a remainder unused: XLA splits its sums by the
    number of threads, so unequal shares could round differently and let replicas drift apart.

    ``locations`` has the socket and the physical core of each. Linux numbers a core's hyperthreads far
    apart, so without it two ranks would get the two halves of the same cores.
    """
    mine = sorted(allowed[local_rank])
    sharers = [rank for rank, cores in enumerate(allowed) if sorted(cores) == mine]
    share = max(1, len(mine) // len(sharers))
    start = sharers.index(local_rank) * share % len(mine)
    mine.sort(key=lambda core: (locations or {}).get(core, (0, 0)))
    return sorted(mine[start : start + share])


@dataclasses.dataclass(frozen=True)
class Gpu:
    #: Position among the GPUs that the rank can see.
    index: int
    #: How many ranks use it, this one included.
    sharers: int
    #: Its name, if it is a MIG instance: a slice of a GPU. The rank then sees that one alone.
    mig: str | None = None


def gpu_for(local_rank: int, visible: Sequence[Sequence[str]]) -> Gpu | None:
    """One rank's GPU, given the ones that each rank on its node can see."""

    def choice(rank: int) -> str | None:
        same_view = [other for other, gpus in enumerate(visible) if gpus == visible[rank]]
        return visible[rank][same_view.index(rank) % len(visible[rank])] if visible[rank] else None

    chosen = choice(local_rank)
    if chosen is None:
        return None
    sharers = sum(choice(rank) == chosen for rank in range(len(visible)))
    return Gpu(0, sharers, chosen) if chosen.startswith("MIG-") else Gpu(visible[local_rank].index(chosen), sharers)


def identify(visible: Sequence[str], usable: Sequence[str]) -> list[str]:
    """Names for the ``visible`` GPUs that mean the same to every rank on the node.

    CUDA counts only the ``usable`` devices. Where Slurm confines each task to its own, all call theirs 0.
    """
    return [usable[int(gpu)] if gpu.isdigit() and int(gpu) < len(usable) else gpu for gpu in visible]


def usable_gpus() -> list[str]:
    """The device files of the GPUs that this process's cgroup lets it open."""
    files = sorted(Path("/dev").glob("nvidia[0-9]*"), key=lambda file: (len(file.name), file.name))
    return [file.name for file in files if os.access(file, os.R_OK | os.W_OK)]


def visible_gpus(environ: Mapping[str, str] = os.environ) -> list[str]:
    """The indices or UUIDs of the GPUs that this process may use, found without starting CUDA."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return [str(index) for index, _ in enumerate(usable_gpus())]
    gpus = [gpu.strip() for gpu in environ["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA stops reading the list at the first entry that is no GPU, such as -1.
    end = next((n for n, gpu in enumerate(gpus) if not (gpu.isdigit() or gpu[:4] in ("GPU-", "MIG-"))), None)
    return gpus[:end]


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def core_locations() -> dict[int, tuple[int, int]]:
    """The socket and the physical core of each allowed core, or nothing where the system does not tell."""

    def read(core: int, name: str) -> int:
        return int(Path(f"/sys/devices/system/cpu/cpu{core}/topology/{name}").read_text())

    try:
        return {core: (read(core, "physical_package_id"), read(core, "core_id")) for core in allowed_cores()}
    except (OSError, ValueError):
        return {}


def pin(cores: Sequence[int]) -> None:
    """Move every thread to ``cores``. XLA sizes its thread pool by them when it starts."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def prepare_jax(gpu: Gpu | None) -> None:
    """Settings that JAX reads once, when its back end starts. The user's own settings win."""
    import jax

    if gpu is None:
        return
    if gpu.mig:  # Of several that are listed, CUDA may show a process only the first.
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.mig
    # JAX does not read this variable by itself.
    jax.config.update("jax_cuda_visible_devices", os.environ.get("JAX_CUDA_VISIBLE_DEVICES") or str(gpu.index))
    if gpu.sharers > 1:
        share_gpu(1 / gpu.sharers, os.environ)


def share_gpu(share: float, environ: MutableMapping[str, str]) -> None:
    """Have JAX take that share of what it would take of a GPU by itself, unless the user has set a fraction."""
    if "XLA_CLIENT_MEM_FRACTION" not in environ:
        environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{_MEMORY_FRACTION * share:.3f}")


def select_device(kind: str, gpu: Gpu | None) -> Any:
    """Start JAX's back end, and make this rank's device the default. ``kind`` is auto, cpu or gpu."""
    import jax

    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Leaves the GPU's memory alone.
    # A step's result is read at once, so no other thread computes it, which would only add latency. JAX reads this
    # setting when its back end starts, and does not read the variable by itself.
    setting = "jax_cpu_enable_async_dispatch"
    before = jax.config.values[setting]
    jax.config.update(setting, os.environ.get(setting.upper(), "").lower() in ("1", "true", "yes", "on"))
    try:
        devices = jax.local_devices(backend=None if kind == "auto" else kind)
    except RuntimeError as error:
        raise RuntimeError(
            f"device is {kind!r}, but JAX has none ({error}). Install the extra `cuda` and check "
            "CUDA_VISIBLE_DEVICES, or use device=cpu."
        ) from error
    finally:
        jax.config.update(setting, before)
    # There are several only if the back end started before `prepare_jax` could hide the others.
    index = gpu.index % len(devices) if gpu and devices[0].platform == "gpu" else 0
    if devices[index] != jax.local_devices()[0]:
        jax.config.update("jax_default_device", devices[index])
    return devices[index]
