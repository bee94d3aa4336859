"""Under mpirun: time each transport's all-reduce beside MPI's and torch's, and the sharded update beside the whole.

On CPU each rank has one core. Every contender sums a vector in the rank's own memory, XLA in its device's. Results are
compared before anything is timed. The contenders take turns in short bursts, so that a noisy spell hits them alike.
"""

import argparse
import importlib.util
import json
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import accel_opt as ao
from accel_opt.sync.allreduce import AllReduce
from benchmarks import contenders

ROUNDS = 15
LENGTHS = {"20 KB": 5_000, "400 KB": 100_000, "6.8 MB": 1_700_000}
SIZES = [5_000, 70_000, 200_000, 500_000, 1_700_000]

Call = Callable[[], Any]


def race(calls: dict[str, Call], seconds: float) -> dict[str, np.ndarray]:
    """Microseconds per call for each contender, in each round, on the slowest rank."""
    world = ao.world()

    def burst(call: Call, count: int) -> float:
        world.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return max(world.gather((time.perf_counter() - start) / count))

    counts = {name: max(2, round(seconds / ROUNDS / burst(call, 3))) for name, call in calls.items()}
    rounds = [[burst(call, counts[name]) * 1e6 for name, call in calls.items()] for _ in range(ROUNDS)]
    return dict(zip(calls, np.transpose(rounds), strict=True))


def ratio(slow: np.ndarray, fast: np.ndarray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(slow / fast, [50, 25, 75]))


def all_reduce_row(length: int, seconds: float, xla: bool) -> dict[str, str]:
    from mpi4py import MPI

    world = ao.world()
    vectors = np.random.default_rng(0).standard_normal((world.size, length), np.float32)
    vector, out = vectors[world.rank].copy(), np.empty(length, np.float32)
    best, messages = (AllReduce(world, length, "float32", "a sum", transport=kind) for kind in ("auto", "mpi"))
    calls: dict[str, Call] = {best.kind: lambda: best(vector), "mpi": lambda: messages(vector)}
    if xla:
        import jax

        from accel_opt.sync.transports.xla import mesh_of

        mesh, on_device = mesh_of(world), jax.device_put(vector)
        psum = mesh.jit(mesh.total)
        calls["xla"] = lambda: psum(on_device).block_until_ready()
    peers: dict[str, Call] = {"MPI.Allreduce": lambda: MPI.COMM_WORLD.Allreduce(vector, out) or out}
    if importlib.util.find_spec("torch"):
        import torch

        contenders._join_process_group(torch.distributed)
        tensor = torch.tensor(vector)
        peers["torch gloo"] = lambda: torch.distributed.all_reduce(tensor) or tensor  # In place.
    for name, call in (calls | peers).items():
        np.testing.assert_allclose(call(), vectors.sum(axis=0), atol=1e-5, err_msg=name)
    times = race(calls | peers, seconds)
    best.close()
    messages.close()
    row = {name: f"{np.median(values):,.0f}" for name, values in times.items()}
    return row | {f"{name} / {best.kind}": ratio(times[name], times[best.kind]) for name in peers}


def update_row(size: int, seconds: float) -> dict[str, str]:
    """A step of clipped Adam whose gradient costs one pass over the vector, so that the update is most of it."""
    import jax

    from accel_opt.graph import T, lib

    calls, held, batch = {}, {}, [np.ones(4, np.float32)]
    for name, sharded in {"replicated": False, "sharded": True, "auto": None}.items():
        w, x = lib.shared(np.linspace(1, 2, size, dtype=np.float32)), T.fvector()
        options = {"update_method": "adam", "grad_norm_clip": 1, "shared_variables": "device"}
        optimizer = ao.A2cOptimizer(1e-6, strategy=ao.Sync(sharded=sharded), **options)
        optimizer.initialize([x], T.dot(w, w) * x.mean(), None, [w])
        optimizer.optimize(batch)
        held[name] = max(ao.world().gather(sum(a.nbytes for a in jax.tree.leaves(optimizer._started.rule_state.value))))
        if sharded is not None:
            calls[name] = lambda optimizer=optimizer: optimizer.optimize(batch)
    times = race(calls, seconds)
    row = {name: f"{np.median(values):,.0f}" for name, values in times.items()}
    return row | {
        "replicated / sharded": ratio(times["replicated"], times["sharded"]),
        "chosen": "sharded" if held["auto"] == held["sharded"] else "replicated",
        "state bytes, replicated": f"{held['replicated']:,}",
        "state bytes, sharded": f"{held['sharded']:,} ({held['sharded'] / held['replicated']:.3f})",
    }


def show(title: str, corner: str, rows: dict[str, dict[str, str]]) -> None:
    header = [corner, *next(iter(rows.values()))]
    lines = [header, ["---"] * len(header), *([name, *row.values()] for name, row in rows.items())]
    if ao.world().rank == 0:
        print(f"\n{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="per contender and size")
    parser.add_argument("--only", choices=["allreduce", "update"])
    parser.add_argument("--xla", action="store_true", help="time XLA's collective too")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--json", action="store_true", help="end with a line that has the tables")
    options = parser.parse_args()

    world = ao.world()
    if world.size == 1:
        parser.error("start it on several ranks: mpirun -n 2 python -m benchmarks.allreduce")
    if options.device == "cpu":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if options.xla:
        world.start_mesh()
    world.use_device(options.device)
    legend, tables = f"on {world.size} ranks, in microseconds; ratios with their quartiles.", {}
    if options.only != "update":
        tables["allreduce"] = {name: all_reduce_row(n, options.seconds, options.xla) for name, n in LENGTHS.items()}
        show(f"One all-reduce {legend}", "Vector", tables["allreduce"])
    if options.only != "allreduce":
        tables["update"] = {f"{n:,}": update_row(n, options.seconds) for n in SIZES}
        show(f"One Adam step {legend}", "Parameters", tables["update"])
    if options.json and world.rank == 0:
        print(json.dumps(tables))


if __name__ == "__main__":
    main()
