"""Whole sweeps by the wall clock, from the command to its end, with their run folders and their report.

together: 16 short trials, with a shared program and without.
seeds: many seeds of PPO beside rejax under vmap. On CPU each side has a process on each core.
growth: time and memory at 100 and 1,000 trials.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from accel_opt.sync.placement import allowed_cores, visible_gpus
from benchmarks.launching import launch
from benchmarks.training_runs import XLA_FLAGS
from benchmarks.training_workloads import ENVS, WORKLOADS

_WORKLOAD = "ppo-cartpole"
_SIXTEEN = {
    "base": "ppo_acrobot",
    "set": {"total_steps": 30_000, "device": "cpu"},
    "grid": {"optimizer.learning_rate": [3e-4, 1e-3], "agent.gamma": [0.98, 0.99]},
    "seeds": 4,
}


class Cost(NamedTuple):
    seconds: float
    #: The peak of the largest process.
    megabytes: float


def cost_of(commands: Sequence[list[str]], variables: Mapping[str, str]) -> tuple[Cost, list[str]]:
    """Of running them all at once; and the last line of each."""
    with tempfile.TemporaryDirectory() as folder:
        began, logs, children = time.perf_counter(), [Path(folder, str(n)) for n in range(len(commands))], []
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                children.append(subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file))
        ends = [os.wait4(child.pid, 0) for child in children]
        cost = Cost(time.perf_counter() - began, max(usage.ru_maxrss for *_, usage in ends) / 1024)
        for child, log, (_, status, _) in zip(children, logs, ends, strict=True):
            child.returncode = os.waitstatus_to_exitcode(status)
            if child.returncode:
                sys.exit(f"{' '.join(child.args)} failed:\n{log.read_text()[-4000:]}")
        return cost, [log.read_text().splitlines()[-1] for log in logs]


def sweep(settings: dict, cache: Path, base: dict | None = None) -> tuple[Cost, int]:
    """It also returns the updates of all trials."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "base.yaml").write_text(json.dumps(base))
        (file := Path(folder, "sweep.yaml")).write_text(json.dumps({"base": "base.yaml"} | settings))
        command = [sys.executable, "-m", "accel_opt", "sweep", str(file), "--out", f"{folder}/out"]
        cost, _ = cost_of([command], {"XDG_CACHE_HOME": str(cache)})
        logs = Path(folder).glob("out/trials/*/metrics.jsonl")
        return cost, sum(json.loads(log.read_text().splitlines()[-1])["updates"] for log in logs)


def rejax(options: argparse.Namespace, cache: Path, flags: str) -> tuple[Cost, int]:
    places = [[core] for core in allowed_cores()] if options.device == "cpu" else [allowed_cores()]
    each, arguments = options.seeds // len(places), [_WORKLOAD, str(options.steps), str(ENVS)]
    arguments += ["--seeds", str(each), "--device", options.device, "--cache", str(cache / flags)]
    commands = [launch(1, "-m", "benchmarks.training_rejax", *arguments, cores=cores) for cores in places]
    cost, lines = cost_of(commands, {"XLA_FLAGS": XLA_FLAGS[flags]})
    return cost, sum(each * json.loads(line)["all_updates"] for line in lines)


def _compared(work: str, ours: Sequence[float], peer: str, theirs: Sequence[float], target: float) -> Iterator[dict]:
    """The first turn has nothing compiled yet."""
    for cache, turns in (("cold", slice(1)), ("warm", slice(1, None))):
        if ours[turns]:
            row = {"work": f"{work}, {cache}", "seconds": median(ours[turns])}
            ratios = [b / a for a, b in zip(ours[turns], theirs[turns], strict=False)]
            yield row | ({peer: median(theirs[turns]), "ratio": median(ratios), "target": target} if ratios else {})


def together(options: argparse.Namespace, cache: Path) -> Iterator[dict]:
    turns = [
        [sweep(_SIXTEEN | {"vectorize": way}, _own_cache(cache, way))[0].seconds for way in ("auto", False)]
        for _ in range(options.turns)
    ]
    ours, apart = zip(*turns, strict=True)
    yield from _compared("16 trials of Acrobot", ours, "vectorize: false", apart, 2.5)


def _own_cache(cache: Path, name: object) -> Path:
    """A cache of its own, which has the native kernels: those are built once for a machine."""
    (own := cache / str(name) / "accel-opt").mkdir(0o700, parents=True, exist_ok=True)
    for built in Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").glob("accel-opt/native-*"):
        if not (own / built.name).exists():
            (own / built.name).symlink_to(built)
    return own.parent


def seeds(options: argparse.Namespace, cache: Path) -> Iterator[dict]:
    base = WORKLOADS[_WORKLOAD].config(options.steps, ENVS, options.device) | {"eval": {"episodes": 0}}
    ours, theirs = [], []
    choices = list(XLA_FLAGS)[: 2 if options.device == "cpu" else 1] if importlib.util.find_spec("rejax") else []
    for _ in range(options.turns):
        cost, updates = sweep({"seeds": options.seeds, "vectorize": True}, _own_cache(cache, "seeds"), base)
        ours.append(cost.seconds)
        if tried := {flags: rejax(options, cache, flags) for flags in choices}:
            choices = [min(tried, key=tried.__getitem__)]
            if tried[choices[0]][1] != updates:
                sys.exit(f"Unequal work: {updates:,} updates beside rejax's {tried[choices[0]][1]:,}.")
            theirs.append(tried[choices[0]][0].seconds)
    yield from _compared(f"{options.seeds:,} seeds of {options.steps:,} steps", ours, "rejax", theirs, 1.5)


def growth(options: argparse.Namespace, cache: Path) -> Iterator[dict]:
    """Each trial takes two rounds, so that all but training shows."""
    base = WORKLOADS[_WORKLOAD].config(2048, ENVS, options.device) | {"eval": {"episodes": 0}}
    for count in (4, 100, 1000):  # The first only compiles.
        rates = {"optimizer.learning_rate": [1e-5 * (1 + n) for n in range(count // 4)]}
        cost, _ = sweep({"grid": rates, "seeds": 4}, _own_cache(cache, "growth"), base)
        if count > 4:
            yield {"work": f"{count:,} trials of 2,048 steps", **cost._asdict()}


def figures_of(row: dict) -> str:
    return ", ".join(f"{name} {value:,.2f}" for name, value in row.items() if name != "work")


def main() -> None:
    parts = {part.__name__: part for part in (together, seeds, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--steps", type=int, default=204_800, help="of each seed: a multiple of 5,120")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    if options.device == "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpus()[:1])
    with tempfile.TemporaryDirectory() as cache:
        for row in (row for name in options.only for row in parts[name](options, Path(cache))):
            rows.append(row)
            if not options.json:
                print(f"{row['work']}: {figures_of(row)}", flush=True)
    if options.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
