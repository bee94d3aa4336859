"""The memory that each kind of backward pass needs by XLA's own analysis, and the time that it takes.

The memory is that of the temporary buffers of one compiled function, the loss and its gradients. The parameters,
the batch and the gradients themselves are not in it.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import accel_opt as ao
from accel_opt import backprop, nn
from accel_opt.graph import T, lib
from accel_opt.graph.computation import Computation
from accel_opt.graph.library import Variable
from accel_opt.graph.residency import wide_types

Model = tuple[Variable, list[Variable]]


def through(layers: Sequence[nn.Dense], x: Variable) -> Variable:
    for layer in layers:
        x = T.tanh(layer(x))
    return x


def blocks_of_8(x: Variable, width: int, depth: int, saving: bool) -> Model:
    rng = np.random.default_rng(0)
    blocks = [[nn.Dense(width, width, rng=rng, gain=1) for _ in range(8)] for _ in range(depth)]
    for block in blocks:
        x = (backprop.recompute_grad(through) if saving else through)(block, x)
    return (x**2).mean(), [param for block in blocks for layer in block for param in layer.get_params()]


def reversible(x: Variable, width: int, depth: int, saving: bool) -> Model:
    rng = np.random.default_rng(0)
    layers = [nn.Dense(width, width, rng=rng, gain=depth**-0.5) for _ in range(2 * depth)]
    branches = [functools.partial(through, [layer]) for layer in layers]
    y1, y2 = backprop.reversible_stack(zip(branches[::2], branches[1::2], strict=True), x, x, save_memory=saving)
    return (y1 * y2).mean(), [param for layer in layers for param in layer.get_params()]


def flow(x: Variable, width: int, depth: int, saving: bool) -> Model:
    rng = np.random.default_rng(0)
    kinds: list[Callable[[], backprop.FlowLayer]] = [
        lambda: backprop.ActNorm(width),
        lambda: backprop.InvertibleLinear(width, rng=rng),
        lambda: backprop.AffineCoupling(width, rng=rng, hidden=[width]),
        lambda: backprop.AffineCoupling(width, rng=rng, hidden=[width], flip=True),
    ]
    model = backprop.Flow([kinds[number % len(kinds)]() for number in range(depth)], save_memory=saving)
    return model.loss(x), model.get_params()


CASES: dict[str, tuple[str, Callable[..., Model], list[int]]] = {
    "recompute": ("`recompute_grad`, {} blocks of 8 layers", blocks_of_8, [8]),
    "reversible": ("Reversible stack, {} blocks", reversible, [8, 64]),
    "flow": ("Flow, {} layers", flow, [8, 64]),
}


def compile_gradient(x: Variable, model: Model, batch: np.ndarray) -> tuple[int, Callable[[], Any]]:
    """The bytes of temporary memory that the loss and its gradients take, and a function that computes them."""
    loss, params = model
    computation = Computation([x], [loss, *lib.grad(loss, params)])
    keys = {cell.number: np.zeros(2, np.uint32) for cell in computation.streams}
    scope = {cell.number: cell.value for cell in computation.reads} | keys
    with wide_types():
        arguments = jax.device_put(([batch], scope))
        compiled = jax.jit(computation.__call__).lower(*arguments).compile()

    def run() -> Any:
        with wide_types():
            return jax.block_until_ready(compiled(*arguments))[0]

    return compiled.memory_analysis().temp_size_in_bytes, run


def measure(build: Callable[..., Model], depth: int, batch: np.ndarray, rounds: int) -> list[str]:
    x = T.fmatrix("x")
    models = [build(x, batch.shape[1], depth, saving) for saving in (False, True)]
    sizes, runs = zip(*(compile_gradient(x, model, batch) for model in models), strict=True)
    plain, saved = (np.concatenate([np.ravel(gradient) for gradient in run()[1:]]) for run in runs)
    error = np.linalg.norm(saved - plain) / np.linalg.norm(plain)

    def milliseconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    turns = [list(map(milliseconds, runs)) for _ in range(rounds)]  # In turn, so that a noisy spell hits both.
    times = [statistics.median(column) for column in zip(*turns, strict=True)]
    return [
        *(f"{size / 2**20:.1f}" for size in sizes),
        f"{sizes[0] / sizes[1]:.1f}x",
        *(f"{value:.1f}" for value in times),
        f"{times[1] / times[0]:.2f}x",
        f"{error:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each function")
    options = parser.parse_args()

    if options.device == "cpu":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    ao.world().use_device(options.device)
    batch = np.random.default_rng(0).standard_normal((options.batch, options.width), np.float32)
    print(f"\n{lib.__name__} {lib.__version__}, JAX {jax.__version__}, {options.device}.")
    print(f"Batch {options.batch}, width {options.width}: one activation is {batch.nbytes / 2**20:.2f} MiB.\n")
    header = ["Model", "Plain, MiB", "Saving, MiB", "Less by", "Plain, ms", "Saving, ms", "Time", "Gradient error"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for title, build, depths in (CASES[name] for name in options.cases):
        for depth in depths:
            row = [title.format(depth), *measure(build, depth, batch, options.rounds)]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
