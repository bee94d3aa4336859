"""Time one optimizer step beside fused torch and jitted optax; under mpirun, beside torch DDP.

torch has its images with their channels last. On one CPU rank it also runs with them first, and under torch.compile.
A peer that is not installed is left out. On CPU each rank has one core.
The contenders take turns in short bursts, so that a noisy spell hits them alike.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import time

import numpy as np

import accel_opt as ao
from benchmarks import contenders
from benchmarks.models import ALL, MODELS, Model

ROUNDS = 15


def measure(model: Model, device: str, seconds: float, quick: bool) -> dict[str, list[float]]:
    """Microseconds per step for each contender, in each round."""
    world = ao.world()
    steps = {"device mode": contenders.ours(model, "device"), "host mode": contenders.ours(model, "host")}
    if importlib.util.find_spec("torch"):
        steps["torch" if world.size == 1 else "torch DDP"] = contenders.with_torch(
            model, f"cuda:{world._gpu.index if world._gpu else 0}" if device == "gpu" else "cpu"
        )
    if "torch" in steps and device == "cpu" and not quick:
        steps["torch, compiled"] = contenders.with_torch(model, "cpu", compiled=True)
        if model.convs:
            steps["torch, channels first"] = contenders.with_torch(model, "cpu", channels_last=False)
    if world.size == 1 and not model.epochs and importlib.util.find_spec("optax"):
        steps["optax"] = contenders.with_optax(model)

    batches = model.batches(world.rank)
    losses = {name: [step(batch) for batch in batches] for name, step in steps.items()}
    for name, values in losses.items():  # The work is equal only if the results are.
        np.testing.assert_allclose(values, losses["device mode"], rtol=1e-2, err_msg=name)
    if world.size > 1:  # The same work on one rank, while the others rest.
        steps["one rank"] = (lambda batch: 0.0) if world.rank else contenders.ours(model, "device", "single")
        steps["one rank"](batches[0])

    def burst(step: contenders.Step, count: int) -> float:
        world.barrier()
        start = time.perf_counter()
        for batch in itertools.islice(itertools.cycle(batches), count):
            step(batch)
        return max(world.gather((time.perf_counter() - start) / count))

    counts = {name: max(1, round(seconds / ROUNDS / burst(step, len(batches) // 2))) for name, step in steps.items()}
    rounds = [{name: burst(step, counts[name]) * 1e6 for name, step in steps.items()} for _ in range(ROUNDS)]
    return {name: [times[name] for times in rounds] for name in steps}


def table(results: dict[str, dict[str, list[float]]]) -> str:
    names = [name for name in next(iter(results.values())) if all(name in times for times in results.values())]
    header = ["Model", *names, *(f"{peer} / device mode" for peer in names[2:])]
    lines = [header, ["---"] * len(header)]
    for model, times in results.items():
        ratios = [np.percentile(np.divide(times[peer], times["device mode"]), [50, 25, 75]) for peer in names[2:]]
        medians = [f"{statistics.median(times[name]):,.0f}" for name in names]
        lines.append([model, *medians, *("{:.2f} ({:.2f} to {:.2f})".format(*ratio) for ratio in ratios)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(ALL), default=list(MODELS))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="per contender and model")
    parser.add_argument("--quick", action="store_true", help="without torch's other layout and torch.compile")
    parser.add_argument("--json", action="store_true", help="print the medians as JSON")
    parser.add_argument("--rounds", action="store_true", help="print the time of every round as JSON")
    options = parser.parse_args()

    world = ao.world()
    if options.device == "cpu":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    world.use_device(options.device)
    results = {name: measure(ALL[name], options.device, options.seconds, options.quick) for name in options.models}
    if world.rank:
        return
    if options.rounds:
        print(json.dumps(results))
    elif options.json:
        print(
            json.dumps({m: {name: statistics.median(t) for name, t in times.items()} for m, times in results.items()})
        )
    else:
        import jax

        lib = ao.graph.lib
        print(f"\n{lib.__name__} {lib.__version__}, JAX {jax.__version__}, {world.size} x {options.device}.")
        print(f"Microseconds per step, and ratios with their quartiles.\n\n{table(results)}")


if __name__ == "__main__":
    main()
