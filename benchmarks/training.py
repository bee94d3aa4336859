"""Whole training against rejax, with the same JAX and equal work: `python -m benchmarks.training`.

It needs rejax 0.1.3 beside accel-opt, and gymnax 0.0.9, since rejax cannot step 1.x. One process runs at a time,
pinned to a core for each rank, and the contenders take turns. We run the real command, with its logs and
checkpoints. Speed is taken after the first fifth of a run. The start is given apart: the time from the command to
our first row, or to rejax's compiled program, with an empty compile cache in the first turn and a warm one later.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.launching import launch, result_of
from benchmarks.training_workloads import WORKLOADS

# Five parts of whole PPO rounds, also with twice the environments.
_STEPS_UNIT = 5 * 2048
_PATIENCE = 1800
#: rejax tries each in its first turn, and keeps the faster. XLA's older emitters and doing without YNNPACK slow it.
XLA_FLAGS = {
    "default flags": "",
    "fused loops": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=4000000 "
    "--xla_cpu_multi_thread_eigen=false --xla_cpu_prefer_vector_width=512",
}


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    #: The workloads that it runs, unless it is asked for by name.
    workloads: Sequence[str]
    #: The contenders that its speed is divided by, each with the ratio to reach, if there is one.
    against: dict[str, float | None] = dataclasses.field(default_factory=dict)
    ranks: int = 1
    #: Multiplies the environments and the batch.
    width: int = 1
    #: Multiplies the run's length.
    length: float = 1


_ALL = tuple(WORKLOADS)
CONTENDERS = {
    "device": Contender("ours", _ALL, {"rejax": 1.5, "rejax-patched": None}),
    "rejax": Contender("rejax", _ALL),
    "rejax-patched": Contender("rejax with our sampling", ("dqn-cartpole",)),
    "host": Contender("ours on the host", ("ppo-cartpole", "dqn-cartpole"), {"device": None}, length=0.2),
    "two-ranks": Contender("2 ranks, twice the batch", ("ppo-cartpole",), {"device": 1.7}, ranks=2, width=2, length=2),
    "two-ranks-split": Contender("2 ranks, the same batch", ("ppo-cartpole",), {"device": None}, ranks=2),
}


@dataclasses.dataclass(frozen=True)
class Run:
    """What one process did after the first fifth of its steps."""

    steps: int
    updates: int
    seconds: float
    #: Seconds from the command until it was training.
    start: float
    #: For rejax, a key of XLA_FLAGS.
    flags: str = ""

    @property
    def speed(self) -> float:
        return self.steps / self.seconds


def ours(name: str, workload: str, steps: int, cache: Path) -> Run:
    contender = CONTENDERS[name]
    with tempfile.TemporaryDirectory() as folder:
        config, out, output = Path(folder, "config.yaml"), Path(folder, "run"), Path(folder, "output")
        config.write_text(json.dumps(WORKLOADS[workload].config(steps, contender.width)))
        overrides = ["eval.episodes=0", f"env.on_device={json.dumps(name != 'host')}"]
        command = launch(contender.ranks, "-m", "accel_opt", "train", str(config), *overrides, "--out", str(out))
        start = _train(command, out / "metrics.jsonl", output, cache)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    first, last = next(row for row in rows if row["steps"] >= steps / 5), rows[-1]
    return Run(*(last[figure] - first[figure] for figure in ("steps", "updates", "seconds")), start)


def _train(command: list[str], log: Path, output: Path, cache: Path) -> float:
    """Runs the command to its end. Returns the seconds until ``log`` had a row."""
    environment, begun = os.environ | {"XDG_CACHE_HOME": str(cache)}, time.perf_counter()
    with output.open("w") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
    try:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            if time.perf_counter() - begun > _PATIENCE:
                sys.exit(f"{' '.join(command)} logged nothing in {_PATIENCE} s:\n{output.read_text()}")
            time.sleep(0.02)
        start = time.perf_counter() - begun
        if process.wait(_PATIENCE):
            sys.exit(f"{' '.join(command)} failed:\n{output.read_text()}")
    finally:
        process.terminate()
        process.wait()
    return start


def rejax(name: str, workload: str, steps: int, cache: Path, flags: str) -> Run:
    arguments = [workload, str(steps), "--cache", str(cache / flags)]
    if name == "rejax-patched":
        arguments.append("--with-replacement")
    begun = time.time()
    result = result_of(
        ["env", f"XLA_FLAGS={XLA_FLAGS[flags]}", *launch(1, "-m", "benchmarks.training_rejax", *arguments)]
    )
    return Run(start=result.pop("ready") - begun, flags=flags, **result)


def measure(workload: str, names: Sequence[str], turns: int, length: float) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(turns):
            for name, earlier in runs.items():
                wanted = WORKLOADS[workload].steps * CONTENDERS[name].length * length
                steps, cache = math.ceil(wanted / _STEPS_UNIT) * _STEPS_UNIT, Path(caches, name)
                if name.startswith("rejax"):
                    choices = [earlier[0].flags] if earlier else XLA_FLAGS
                    tried = [rejax(name, workload, steps, cache, flags) for flags in choices]
                    earlier.append(max(tried, key=lambda run: run.speed))
                else:
                    earlier.append(ours(name, workload, steps, cache))
    work = {name: run.updates * CONTENDERS[name].width / run.steps for name, (run, *_) in runs.items()}
    if max(work.values()) > 1.01 * min(work.values()):
        sys.exit(f"The contenders did unequal work on {workload}. Updates per step: {work}")
    return runs


def lines(workload: str, runs: dict[str, list[Run]]) -> Iterator[str]:
    for name, own in runs.items():
        contender, (cold, *warm), ratios = CONTENDERS[name], own, []
        for other, target in contender.against.items():
            if other in runs:
                ratio = median(run.speed / theirs.speed for run, theirs in zip(own, runs[other], strict=True))
                verdict = f" (target {target:g}{'' if ratio >= target else ', missed'})" if target else ""
                ratios.append(f"{ratio:.2f} × {CONTENDERS[other].title}{verdict}")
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
    workloads: Sequence[str] = _ALL, contenders: Sequence[str] | None = None, turns: int = 3, length: float = 1
) -> dict:
    """Prints the table, and returns every run's figures."""
    cores, results = len(os.sched_getaffinity(0)), {}
    print(f"\nJAX {importlib.metadata.version('jax')}. Medians of {turns}, with the least and the greatest.\n")
    print("| Work | Contender | Steps a second | Ratio | Start, cold (s) | Start, warm (s) |\n" + "|---" * 6 + "|")
    for workload in workloads:
        names = [
            name
            for name, contender in CONTENDERS.items()
            if (name in contenders if contenders else workload in contender.workloads)
            and (name != "rejax-patched" or WORKLOADS[workload].agent == "dqn")
            and contender.ranks <= cores
        ]
        if names:
            runs = measure(workload, names, turns, length)
            print(*lines(workload, runs), sep="\n", flush=True)
            results[workload] = {name: [dataclasses.asdict(run) for run in own] for name, own in runs.items()}
    if cores < 2:
        print("\nThe rows for 2 ranks need two cores.")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_ALL, default=_ALL)
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), help="run these, on every workload")
    parser.add_argument("--turns", type=int, default=3, help="runs of each contender on each workload")
    parser.add_argument("--length", type=float, default=1, help="multiplies the steps of every run")
    options = parser.parse_args()
    if options.turns < 1 or options.length <= 0:
        parser.error("--turns and --length must be above 0")
    report(**vars(options))


if __name__ == "__main__":
    main()
