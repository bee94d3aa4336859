"""Joins the ranks' JAX back ends into one, so that compiled code can hold collectives. MPI introduces them."""

import importlib.util
import os
import pkgutil
import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .job import World

_TOO_LATE = "JAX had started before the ranks could join"
# What JAX has no public way for: to tell whether it has started, and to keep gloo on loopback.
_INTERNALS = (
    "jax._src.xla_bridge:backends_are_initialized",
    "jax._src.xla_bridge:make_cpu_client",
    "jax._src.xla_bridge:register_backend_factory",
    "jax._src.distributed:global_state.client",
    "jax._src.lib:_jax.make_gloo_tcp_collectives",
)
_WITHOUT = "Install JAX 0.12 or older, or go through the host with ACCEL_OPT_MESH=0 and transport='host'."


def obstacle(ranks: Sequence[Mapping[str, Any]]) -> str | None:
    """Why ranks with these facts do not form a mesh of their own accord, or None if they do."""
    settings = {rank["setting"] for rank in ranks}
    if unknown := settings - {"", "0", "1"}:
        raise ValueError(f"ACCEL_OPT_MESH must be 0 or 1, not {min(unknown)!r}.")
    if "0" in settings:
        return "ACCEL_OPT_MESH is 0"
    if "1" not in settings and not all(rank["sharers"] for rank in ranks):
        return "a rank has no GPU"
    if "1" not in settings and any(rank["sharers"] > 1 for rank in ranks):
        return "ranks share a GPU"
    if lack := next((rank["lack"] for rank in ranks if rank["lack"]), None):
        return lack
    return _TOO_LATE if any(rank["started"] for rank in ranks) else None


def start_if_suited(world: "World") -> str | None:
    """Collective. Returns the obstacle, if there is one."""
    mine = {
        "setting": os.environ.get("ACCEL_OPT_MESH", ""),
        "sharers": world._card.sharers if world._card and _can_use_gpus() else 0,
    }
    reason = obstacle(world.gather(mine | _state_of_jax(), name="the choice of a mesh"))
    if reason is None:
        start(world)
    return reason


def _can_use_gpus() -> bool:
    import jax

    return jax.config.values["jax_platforms"] != "cpu" and importlib.util.find_spec("jax_plugins") is not None


def _state_of_jax() -> dict[str, Any]:
    """What this JAX lacks for a mesh, if anything, and else whether it has started."""
    for name in _INTERNALS:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return {"lack": f"this JAX has no {name.replace(':', '.')}", "started": None}
    return {"lack": None, "started": pkgutil.resolve_name(_INTERNALS[0])()}


def start(world: "World") -> None:
    """Collective."""
    import jax

    from .stores.membership import meeting_point

    ranks = world.gather({"host": socket.gethostname()} | _state_of_jax(), name="start_mesh()")
    hosts, lacks, started = ([rank[key] for rank in ranks] for key in ("host", "lack", "started"))
    if lack := next(filter(None, lacks), None):
        raise RuntimeError(f"XLA's collectives cannot be used: {lack}. {_WITHOUT}")
    if any(started):
        raise RuntimeError(
            f"XLA's collectives cannot be used: {_TOO_LATE} (on rank {started.index(True)}). Call "
            "ao.world().start_mesh() before anything is computed or a device is chosen, or set ACCEL_OPT_MESH=1."
        )
    offer = None
    if world.rank == 0:
        interface, host = meeting_point(hosts)
        interface = interface.replace("*", "0.0.0.0")
        # Left alone, JAX would listen everywhere, on a port that it derives from the Slurm job's id.
        with socket.socket() as probe:
            probe.bind((interface, 0))
            offer = [interface, host, probe.getsockname()[1]]
    interface, host, port = world.gather(offer, name="start_mesh()")[0]
    _prepare_environment(host)
    if len(set(hosts)) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # It would prefer any other interface.
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        f"{host}:{port}",
        world.size,
        world.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{interface}:{port}",
        initialization_timeout=int(min(max(world._watch.timeout, 10), 3600)),
    )
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # JAX has taken it over, and would ignore the signal.
    if len(set(hosts)) == 1:
        _keep_gloo_on_loopback()


def _prepare_environment(host: str) -> None:
    if {"grpc_proxy", "https_proxy", "http_proxy"} & os.environ.keys():
        os.environ.setdefault("no_grpc_proxy", host)  # Or gRPC would seek rank 0 through the site's web proxy.
    # XLA divides GPU autotuning among the ranks, and so would wait for all in a function that only one compiles.
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_shard_autotuning" not in flags and (not flags or flags.lstrip().startswith("--")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def _keep_gloo_on_loopback() -> None:
    """XLA's CPU collectives listen at the host's own address, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        try:
            client: Any = distributed.global_state.client
            return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, "127.0.0.1"))
        except TypeError as error:
            raise RuntimeError(f"This JAX cannot keep XLA's collectives on loopback ({error}). {_WITHOUT}") from error

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
