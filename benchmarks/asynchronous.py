"""What asynchronous training gains with a slow worker, and what a push costs on each store.

    python benchmarks/asynchronous.py [--seconds S]

It starts two ranks with mpirun, and needs two idle cores.
"""

import argparse
import math
import subprocess
import sys
import time
from typing import Any

import numpy as np

import accel_opt as ao
from accel_opt.sync.launcher import needs_mpi, which_mpirun

SLOWDOWN = 3
SIZES = {"20 KB": 5_000, "6.8 MB": 1_700_000}
STORES = ("shared_memory", "server")


def regression(strategy: Any) -> tuple[Any, list[np.ndarray]]:
    """An optimizer for an MLP 8-256-256-4, and a batch of 512."""
    from accel_opt.graph import T, lib

    rng, x, y = np.random.default_rng(0), T.fmatrix("x"), T.fmatrix("y")
    shapes = [(8, 256), (256, 256), (256, 4)]
    params = [lib.shared((rng.normal(size=shape) / math.sqrt(shape[0])).astype("float32")) for shape in shapes]
    loss = T.mean((T.tanh(T.tanh(x @ params[0]) @ params[1]) @ params[2] - y) ** 2)
    optimizer = ao.A2cOptimizer(1e-3, update_method="adam", strategy=strategy, shared_variables="device")
    optimizer.initialize([x, y], loss, None, params)
    return optimizer, [rng.normal(size=(512, width)).astype("float32") for width in (8, 4)]


def quadratic(size: int, store: str) -> tuple[Any, list[np.ndarray]]:
    """An optimizer whose gradient costs next to nothing, so that a step is its push."""
    from accel_opt.graph import T, lib

    w, x = lib.shared(np.zeros(size, "float32")), T.fscalar("x")
    optimizer = ao.A2cOptimizer(1e-3, update_method="adam", strategy=ao.Async(store=store), shared_variables="device")
    optimizer.initialize([x], T.sum((w - x) ** 2), None, [w])
    return optimizer, [np.array(1000, "float32")]


def step_time(optimizer: Any, batch: list[np.ndarray]) -> float:
    """The median time of a step, as the slower rank finds it. This also warms up."""
    times = []
    for _ in range(21):
        start = time.perf_counter()
        optimizer.optimize(batch)
        times.append(time.perf_counter() - start)
    return max(ao.world().gather(float(np.median(times))))


def rate(optimizer: Any, batch: list[np.ndarray], seconds: float, delay: float = 0.0, in_step: bool = False) -> float:
    """Gradients per second, over both ranks. Rank 1 loses ``delay`` seconds before each."""
    world = ao.world()
    with optimizer:
        usual = step_time(optimizer, batch)
        # Ranks that keep in step must take the same number of steps, so cannot each go by the clock.
        quota = math.ceil(seconds / (usual + delay)) if in_step else math.inf
        start, count = time.perf_counter(), 0
        while count < quota and (in_step or time.perf_counter() - start < seconds):
            if delay and world.rank == 1:
                time.sleep(delay)
            optimizer.optimize(batch)
            count += 1
        mine = count / (time.perf_counter() - start)
    return sum(world.gather(mine))


def measure(seconds: float) -> str:
    delay = (SLOWDOWN - 1) * step_time(*regression("single"))
    in_step = rate(*regression("sync"), seconds, delay, in_step=True)
    free = rate(*regression("async"), seconds, delay)
    lines = [
        f"| One of 2 workers slowed {SLOWDOWN}x | Gradients per second | Against sync |",
        "|---|---|---|",
        f"| sync | {in_step:,.0f} | 1.00 |",
        f"| async | {free:,.0f} | {free / in_step:.2f} |",
        "",
        f"| Pushes per second (Adam, 3 chunks, 2 workers) | {' | '.join(SIZES)} |",
        "|---|---|---|",
    ]
    for store in STORES:
        rates = [f"{rate(*quadratic(size, store), seconds):,.0f}" for size in SIZES.values()]
        lines.append(f"| {store} | {' | '.join(rates)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=4.0, help="the length of each of the six measurements")
    seconds = parser.parse_args().seconds
    if not needs_mpi():
        if (mpirun := which_mpirun()) is None:
            sys.exit("This benchmark needs mpirun. Load your cluster's MPI, or install the extra `mpich`.")
        sys.exit(subprocess.call([mpirun, "-n", "2", sys.executable, *sys.argv]))
    if ao.world().size != 2:
        sys.exit("This benchmark is for 2 ranks. Run it without mpirun, and it starts them.")
    table = measure(seconds)
    if ao.world().rank == 0:
        print(table)


if __name__ == "__main__":
    main()
