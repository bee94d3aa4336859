"""How far one step is from what the core can do at all, and where XLA spends it.

The arithmetic floor is the step's multiply-adds at the rate of the fastest large matrix product, numpy's or XLA's. The
memory floor is the update's traffic at the rate of copies between as many vectors. The update cannot begin before the
gradient's norm is known, so the two add up.
"""

import collections
import gzip
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import accel_opt as ao
from benchmarks import contenders
from benchmarks.models import MODELS, Model

# Adam reads the gradient, the parameters and two moments, and writes three of them. The norm reads the gradient too.
_PASSES = 8
_ROUNDS = 9
# By the first word that an op's name holds. YNNPACK's fusions also take the few sums, and our kernels the pooling.
_KINDS = dict.fromkeys(("convolution", "conv_", "dot", "ynn", "ffi_call"), "products")
_KINDS |= dict.fromkeys(("select", "add", "subtract", "multiply"), "elementwise")
_KINDS |= dict.fromkeys(("copy", "transpose", "slice", "concatenate", "gather"), "copies")


def operations(model: Model) -> int:
    """Floating-point operations of a gradient: three products for each layer, but two for the first."""
    layers = [math.prod(shape) * positions for shape, positions in model.layers()]
    return 2 * model.batch * (3 * sum(layers) - layers[0])


def seconds(work: Callable[[], Any]) -> float:
    """For one call, in a burst of a tenth of a second."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1 or not calls:
        work()
        calls += 1
    return elapsed / calls


def profile(work: Callable[[], Any], calls: int) -> dict[str, float]:
    """Each kind of op's share of the time inside XLA."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                work()
        events = json.loads(gzip.decompress(next(Path(folder).rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]
    spent: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if "hlo_op" in event.get("args", {}) and not event["name"].startswith(("while", "call")):
            spent[next((kind for word, kind in _KINDS.items() if word in event["name"]), "elementwise")] += event["dur"]
    return {kind: duration / sum(spent.values()) for kind, duration in spent.items()}


def row(name: str, model: Model) -> str:
    import jax

    step, batches = contenders.ours(model, "device"), itertools.cycle(model.batches(0))
    square, product = np.ones((1024, 1024), np.float32), jax.jit(jax.numpy.dot)
    on_device = jax.device_put(square)
    vectors = np.ones((4, sum(weight.size for weight in model.weights())), np.float32)
    works: dict[str, Callable[[], Any]] = {
        "step": lambda: step(next(batches)),
        "numpy": lambda: square @ square,
        "xla": lambda: product(on_device, on_device).block_until_ready(),
        "copy": lambda: np.copyto(vectors[:2], vectors[2:]),
    }
    for work in works.values():
        work()
    rounds = [{kind: seconds(work) for kind, work in works.items()} for _ in range(_ROUNDS)]
    took = {kind: statistics.median(times[kind] for times in rounds) for kind in works}
    peak = 2 * len(square) ** 3 / min(took["numpy"], took["xla"])
    arithmetic, memory = operations(model) / peak, took["copy"] * _PASSES / len(vectors)
    shares = profile(works["step"], 20)
    cells = [
        f"{took['step'] * 1e6:,.0f}",
        f"{arithmetic * 1e6:,.0f} at {peak / 1e9:.0f} GFLOP/s",
        f"{memory * 1e6:,.0f} at {vectors.nbytes / took['copy'] / 1e9:.0f} GB/s",
        f"{took['step'] / (arithmetic + memory):.1f}",
        *(f"{shares.get(kind, 0):.0%}" for kind in ("products", "copies", "elementwise")),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    ao.world().use_device("cpu")
    print("| Model | Step | Arithmetic floor | Memory floor | Step over both | Products | Copies | Elementwise |")
    print("|---" * 8 + "|")
    for name, model in MODELS.items():
        print(row(name, model), flush=True)


if __name__ == "__main__":
    if len(os.sched_getaffinity(0)) > 1:
        raise SystemExit("The floors are for one core: taskset -c 0 python -m benchmarks.floors")
    main()
