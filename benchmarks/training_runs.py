"""Runs one contender of `benchmarks.training` once, and takes its speed."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from accel_opt.sync.placement import allowed_cores, visible_gpus
from benchmarks.launching import launch, result_of
from benchmarks.training_workloads import ENVS, WORKLOADS

# A run is five parts of whole PPO rounds.
_STEPS_PER_ENV = 5 * 128
_PATIENCE = 1800
#: rejax tries each in its first turn, and keeps the faster. XLA's older emitters and doing without YNNPACK slow it.
XLA_FLAGS = {
    "default flags": "",
    "fused loops": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=4000000 "
    "--xla_cpu_multi_thread_eigen=false --xla_cpu_prefer_vector_width=512",
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How our command is started."""

    ranks: int = 1
    #: In one process.
    devices: int = 1
    #: Independent commands that run side by side.
    copies: int = 1
    on_device: bool = True

    @property
    def size(self) -> int:
        """The cores, or the GPUs, that it takes."""
        return self.ranks * self.devices * self.copies


@dataclasses.dataclass(frozen=True)
class Task:
    workload: str
    device: str
    envs: int
    #: Multiplies the workload's rounds.
    length: float

    @property
    def steps(self) -> int:
        per_env = WORKLOADS[self.workload].steps / ENVS * self.length
        return math.ceil(per_env / _STEPS_PER_ENV) * _STEPS_PER_ENV * self.envs


@dataclasses.dataclass(frozen=True)
class Run:
    """What a contender did after the first fifth of its steps."""

    steps: int
    updates: int
    seconds: float
    #: Seconds from the command until it was training.
    start: float
    envs: int
    #: For rejax, a key of XLA_FLAGS.
    flags: str = ""

    @property
    def speed(self) -> float:
        return self.steps / self.seconds


def is_equal_work(runs: Sequence[Run]) -> bool:
    """Whether all had as many updates in a round."""
    work = [run.updates * run.envs / run.steps for run in runs]
    return max(work) <= 1.01 * min(work)


def _command(task: Task, count: int, copy: int, ranks: int, *arguments: str) -> list[str]:
    """On CPU a copy gets ``count`` cores of its own. Else it gets so many GPUs, and compiles on all cores."""
    own = slice(copy * count, (copy + 1) * count)
    if task.device == "cpu":
        return launch(ranks, *arguments, cores=allowed_cores()[::-1][own])
    gpus = f"CUDA_VISIBLE_DEVICES={','.join(visible_gpus()[own])}"
    return ["env", gpus, *launch(ranks, *arguments, cores=allowed_cores())]


def ours(task: Task, layout: Layout, cache: Path) -> Run:
    settings = ["eval.episodes=0", f"env.on_device={json.dumps(layout.on_device)}"]
    variables = {"XDG_CACHE_HOME": str(cache)}
    if layout.devices > 1:
        settings.append(f"devices={layout.devices}")
        if task.device == "cpu":
            variables["JAX_NUM_CPU_DEVICES"] = str(layout.devices)
    with tempfile.TemporaryDirectory() as folder:
        config, commands = Path(folder, "config.yaml"), {}
        config.write_text(json.dumps(WORKLOADS[task.workload].config(task.steps, task.envs, task.device)))
        for copy in range(layout.copies):
            out = Path(folder, str(copy))
            arguments = "-m", "accel_opt", "train", str(config), *settings, "--out", str(out)
            commands[out] = _command(task, layout.ranks * layout.devices, copy, layout.ranks, *arguments)
        starts = _train(commands, variables)
        return _while_all_trained(task, [(start, _rows(out)) for out, start in starts.items()])


def _rows(out: Path) -> list[dict]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def _train(commands: dict[Path, list[str]], variables: dict[str, str]) -> dict[Path, float]:
    """Runs the command of each run folder, all at once. Returns the seconds until each had logged a row."""
    begun, starts, processes = time.perf_counter(), {}, {}
    with contextlib.ExitStack() as stack:
        for out, command in commands.items():
            with out.with_suffix(".txt").open("w") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                processes[out] = stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **streams))
            stack.callback(processes[out].terminate)
        while len(starts) < len(commands) and time.perf_counter() - begun < _PATIENCE:
            for out in commands.keys() - starts.keys():
                log = out / "metrics.jsonl"
                if processes[out].poll() is not None or (log.exists() and log.stat().st_size):
                    starts[out] = time.perf_counter() - begun
            time.sleep(0.02)
        for out, process in processes.items():
            if out not in starts or process.wait(_PATIENCE):
                problem = "failed" if out in starts else f"logged nothing in {_PATIENCE} s"
                sys.exit(f"{' '.join(commands[out])} {problem}:\n{out.with_suffix('.txt').read_text()}")
    return starts


def _while_all_trained(task: Task, logs: list[tuple[float, list[dict]]]) -> Run:
    """The sum over runs, each with its start and its rows. A run that has the machine to itself would flatter it."""
    timed = [[(start + row["seconds"] - rows[0]["seconds"], row) for row in rows] for start, rows in logs]
    begin = max(next(moment for moment, row in rows if row["steps"] >= task.steps / 5) for rows in timed)
    end = min(rows[-1][0] for rows in timed)
    within = [[row for moment, row in rows if begin <= moment <= end] for rows in timed]
    if min(map(len, within)) < 2:
        sys.exit(f"The runs of {task.workload} were too short to be timed. Raise --length.")
    steps, updates, seconds = (
        [rows[-1][figure] - rows[0][figure] for rows in within] for figure in ("steps", "updates", "seconds")
    )
    return Run(sum(steps), sum(updates), mean(seconds), max(start for start, _ in logs), task.envs)


def rejax(task: Task, cache: Path, flags: str, *, patched: bool) -> Run:
    arguments = [task.workload, str(task.steps), str(task.envs), "--device", task.device, "--cache", str(cache / flags)]
    if patched:
        arguments.append("--with-replacement")
    begun, command = time.time(), _command(task, 1, 0, 1, "-m", "benchmarks.training_rejax", *arguments)
    result = result_of(["env", f"XLA_FLAGS={XLA_FLAGS[flags]}", *command])
    return Run(start=result.pop("ready") - begun, envs=task.envs, flags=flags, **result)
