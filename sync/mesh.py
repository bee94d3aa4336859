"""Joins the ranks' JAX back ends into one, so that compiled code can hold collectives. MPI introduces them."""

import atexit
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from .address import Ranks, meeting_point
from .placement import Gpu

_TOO_LATE = "JAX had started before the ranks could join"
# JAX ends a job whose rank is silent, without naming the operation. These seconds let our own time-out come first.
_HEAD_START = 30
# JAX takes 32-bit integers, and our time-out may be infinite.
_MOST_SECONDS = 10**6


class Facts(TypedDict):
    #: The rank's ACCEL_OPT_MESH.
    setting: str
    #: How many ranks use its GPU. 0 if it has none.
    sharers: int
    #: Whether that GPU is a MIG instance.
    mig: bool
    #: Whether its JAX has started.
    started: bool


def obstacle(ranks: Sequence[Facts]) -> str | None:
    """Why ranks with these facts do not form a mesh of their own accord, or None if they do."""
    settings = {rank["setting"] for rank in ranks}
    if unknown := settings - {"", "0", "1"}:
        raise ValueError(f"ACCEL_OPT_MESH must be 0 or 1, not {min(unknown)!r}.")
    if "0" in settings:
        return "ACCEL_OPT_MESH is 0"
    if "1" not in settings and not all(rank["sharers"] for rank in ranks):
        return "a rank has no GPU"
    if "1" not in settings and (reason := nccl_obstacle(ranks)):
        return reason
    return _TOO_LATE if any(rank["started"] for rank in ranks) else None


def nccl_obstacle(ranks: Sequence[Facts]) -> str | None:
    """Why NCCL cannot join these ranks' GPUs, or None."""
    if any(rank["mig"] for rank in ranks):
        return "a rank's GPU is a MIG instance"
    return "ranks share a GPU" if any(rank["sharers"] > 1 for rank in ranks) else None


def own_facts(gpu: Gpu | None) -> Facts:
    gpu = gpu if _can_use_gpus() else None
    return Facts(
        setting=os.environ.get("ACCEL_OPT_MESH", ""),
        sharers=gpu.sharers if gpu else 0,
        mig=bool(gpu and gpu.mig),
        started=_jax_has_started(),
    )


def _can_use_gpus() -> bool:
    import jax

    return jax.config.values["jax_platforms"] != "cpu" and importlib.util.find_spec("jax_plugins") is not None


def _jax_has_started() -> bool:
    from jax._src import xla_bridge  # JAX 0.7 to 0.12 have no public way to tell.

    return xla_bridge.backends_are_initialized()


def start(world: Ranks, *, timeout: float) -> None:
    """Collective."""
    import jax

    hosts, started = zip(*world.gather([socket.gethostname(), _jax_has_started()], name="start_mesh()"), strict=True)
    if any(started):
        raise RuntimeError(
            f"XLA's collectives cannot be used: {_TOO_LATE} (on rank {started.index(True)}). Call "
            "ao.world().start_mesh() before anything is computed or a device is chosen, or set ACCEL_OPT_MESH=1."
        )
    address = (len(set(hosts)) == 1 and _private_socket(world)) or _free_port(world)
    _prepare_environment(address.partition(":")[0])
    if len(set(hosts)) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # It would prefer any other interface.
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        address,
        world.size,
        world.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=int(min(max(timeout, 10), 3600)),
        heartbeat_timeout_seconds=int(min(timeout + _HEAD_START, _MOST_SECONDS)),
    )
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # JAX has taken it over, and would ignore the signal.
    if len(set(hosts)) == 1:
        _keep_gloo_on_loopback()


def _private_socket(world: Ranks) -> str | None:
    """The coordinator asks for no key, so on one node it listens in a folder that only its owner can enter.

    None if the ranks cannot meet there, as in containers with a /tmp each.
    """
    folder = None
    if world.rank == 0:
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="accel-opt-mesh-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
    folder = world.gather(folder, name="start_mesh()")[0]
    # A socket's path has at most 107 bytes, and gRPC reads it as a URI.
    usable = bool(folder and re.fullmatch(r"[\w/.-]{1,100}", folder, re.ASCII) and Path(folder).is_dir())
    return f"unix:{folder}/socket" if all(world.gather(usable, name="start_mesh()")) else None


def _free_port(world: Ranks) -> str:
    """Left alone, JAX would listen everywhere, on a port that it derives from the Slurm job's id."""
    host, port = meeting_point(world), None
    if world.rank == 0:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((host, 0))
            port = probe.getsockname()[1]
    if not (port := world.gather(port, name="start_mesh()")[0]):
        raise ValueError(f"Rank 0 cannot listen at {host}. Set ACCEL_OPT_HOST to an address of its node.")
    return f"{host}:{port}"


def _prepare_environment(host: str) -> None:
    if {"grpc_proxy", "https_proxy", "http_proxy"} & os.environ.keys():
        os.environ.setdefault("no_grpc_proxy", host)  # Or gRPC would seek rank 0 through the site's web proxy.
    # XLA divides GPU autotuning among the ranks, and so would wait for all in a function that only one compiles.
    # The variable reaches a user's own jit too. Ours goes first, as XLA stops reading at a word that is no flag.
    if "xla_gpu_shard_autotuning" not in (flags := _xla_flags()):
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}".strip()


def _xla_flags() -> str:
    """XLA takes a value that starts with no dash for the name of a file, and reads that as it would the value."""
    value = os.environ.get("XLA_FLAGS", "")
    if not value.strip() or value.lstrip().startswith("-"):
        return value
    try:
        return os.fsdecode(Path(value).read_bytes())
    except OSError as error:
        raise ValueError(
            f"XLA_FLAGS names the file {value!r}, which cannot be read: {error.strerror}. Give a file that every "
            "node has, or flags that start with --."
        ) from None


def _keep_gloo_on_loopback() -> None:
    """XLA's CPU collectives listen at the host's own address, and JAX 0.7 to 0.12 have no setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> _jax.Client:
        coordinator = distributed.global_state.client
        assert coordinator is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(coordinator, "127.0.0.1"))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
