"""Whole training against rejax, with the same JAX and equal work: `python -m benchmarks.training`.

It needs rejax 0.1.3 beside accel-opt, and gymnax 0.0.9, since rejax cannot step 1.x. The contenders take turns, on
CPU with a core for each rank. We run the real command, with its logs and checkpoints; on a GPU it saves only at the
end. Speed is taken after the first fifth of a run. The start is given apart: the time from the command to our first
row, or to rejax's compiled program, with an empty compile cache in the first turn and a warm one later.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from accel_opt.sync.placement import allowed_cores, visible_gpus
from benchmarks.training_runs import XLA_FLAGS, Layout, Run, Task, is_equal_work, ours, rejax
from benchmarks.training_workloads import ENVS, WORKLOADS

_ALL = tuple(WORKLOADS)


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    #: The workloads that it runs, unless it is asked for by name.
    workloads: Sequence[str]
    #: The contenders that its speed is divided by, each with the ratio to reach, if there is one.
    against: dict[str, float | None] = dataclasses.field(default_factory=dict)
    layout: Layout = dataclasses.field(default_factory=Layout)
    #: Multiplies the environments and the batch.
    width: int = 1
    #: Multiplies the run's rounds.
    length: float = 1


def contenders_on(device: str, parallel: int, target: float = 1.5) -> dict[str, Contender]:
    """``parallel`` is the number of ranks, devices or runs for those that have several. ``target`` is for a CPU."""
    on_cpu, ppo, wider = device == "cpu", ("ppo-cartpole",), f"{parallel} times the batch"
    scaling = {"device": 1.7 if on_cpu and parallel == 2 else None, "separate": None}
    return {
        "device": Contender("ours", _ALL, {"rejax": target if on_cpu else 1.2, "rejax-patched": None}),
        "rejax": Contender("rejax", _ALL),
        "rejax-patched": Contender("rejax with our sampling", ("dqn-cartpole", "sac-pendulum", "td3-pendulum")),
        "host": Contender(
            "ours on the host", ("ppo-cartpole", "dqn-cartpole"), {"device": None}, Layout(on_device=False), length=0.1
        ),
        "ranks": Contender(f"{parallel} ranks, {wider}", ppo, scaling, Layout(ranks=parallel), parallel),
        "ranks-split": Contender(f"{parallel} ranks, the same batch", ppo, {"device": None}, Layout(ranks=parallel)),
        "devices": Contender(f"{parallel} devices, {wider}", (), {"device": None}, Layout(devices=parallel), parallel),
        # They exchange nothing, so this is the most that the machine allows so many ranks.
        "separate": Contender(f"{parallel} separate runs side by side", ppo, {"device": None}, Layout(copies=parallel)),
    }


def measure(task: Task, contenders: dict[str, Contender], turns: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    flag_sets = list(XLA_FLAGS) if task.device == "cpu" else ["default flags"]
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(turns):
            for name, contender in contenders.items():
                own = dataclasses.replace(task, envs=task.envs * contender.width, length=task.length * contender.length)
                earlier, cache = runs[name], Path(caches, name)
                if name.startswith("rejax"):
                    choices = [earlier[0].flags] if earlier else flag_sets
                    tried = [rejax(own, cache, flags, patched=name == "rejax-patched") for flags in choices]
                    earlier.append(max(tried, key=lambda run: run.speed))
                else:
                    earlier.append(ours(own, contender.layout, cache))
    if not is_equal_work([first for first, *_ in runs.values()]):
        sys.exit(f"The contenders did unequal work on {task.workload}: {runs}")
    return runs


def lines(workload: str, contenders: dict[str, Contender], runs: dict[str, list[Run]]) -> Iterator[str]:
    for name, own in runs.items():
        contender, (cold, *warm), ratios = contenders[name], own, []
        for other, target in contender.against.items():
            if other in runs:
                ratio = median(run.speed / theirs.speed for run, theirs in zip(own, runs[other], strict=True))
                verdict = f" (target {target:g}{'' if ratio >= target else ', missed'})" if target else ""
                ratios.append(f"{ratio:.2f} × {contenders[other].title}{verdict}")
        speeds = [run.speed for run in own]
        cells = [
            workload,
            f"{contender.title} ({cold.flags})" if cold.flags else contender.title,
            f"{median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
            "; ".join(ratios),
            f"{cold.start:.1f}",
            f"{median(run.start for run in warm):.1f}" if warm else "",
        ]
        yield f"| {' | '.join(cells)} |"


def report(
    workloads: Sequence[str] = _ALL,
    contenders: Sequence[str] | None = None,
    turns: int = 3,
    length: float = 1,
    device: str = "cpu",
    envs: int = ENVS,
    parallel: int = 2,
) -> dict:
    """Prints the table, and returns every run's figures."""
    room, results = len(allowed_cores() if device == "cpu" else visible_gpus()), {}
    jax = importlib.metadata.version("jax")
    print(f"\nJAX {jax}, {envs:,} environments on {device}. Medians of {turns}, with the least and the greatest.\n")
    print("| Work | Contender | Steps a second | Ratio | Start, cold (s) | Start, warm (s) |\n" + "|---" * 6 + "|")
    for workload in workloads:
        chosen = {
            name: contender
            for name, contender in contenders_on(device, parallel, WORKLOADS[workload].target).items()
            if (name in contenders if contenders else workload in contender.workloads)
            and (name != "rejax-patched" or WORKLOADS[workload].has_replay)
            and contender.layout.size <= room
        }
        if chosen:
            runs = measure(Task(workload, device, envs, length), chosen, turns)
            print(*lines(workload, chosen, runs), sep="\n", flush=True)
            results[workload] = {name: [dataclasses.asdict(run) for run in own] for name, own in runs.items()}
    if room < parallel:
        print(f"\nRows that need more than {room} {'cores' if device == 'cpu' else 'GPUs'} are left out.")
    return results


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), list(contenders_on("cpu", 2))
    parser.add_argument("--workloads", nargs="+", choices=_ALL, default=_ALL)
    parser.add_argument("--contenders", nargs="+", choices=names, help="run these, on every workload")
    parser.add_argument("--turns", type=int, default=3, help="runs of each contender on each workload")
    parser.add_argument("--length", type=float, default=1, help="multiplies the rounds of every run")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--envs", type=int, default=ENVS, help="the batch and the steps grow with it")
    parser.add_argument("--parallel", type=int, default=2, help="ranks, devices or runs in the rows with several")
    parser.add_argument("--json", action="store_true", help="end with a line that has every run's figures")
    options = vars(parser.parse_args())
    if options["turns"] < 1 or options["length"] <= 0 or options["parallel"] < 2:
        parser.error("--turns and --length must be above 0, and --parallel above 1")
    if options["envs"] < ENVS or options["envs"] % ENVS:
        parser.error(f"--envs must be {ENVS}, or a multiple of it")
    as_json = options.pop("json")
    results = report(**options)
    if as_json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
