"""Starts the processes that are measured."""

import json
import os
import subprocess
import sys
from typing import Any

from accel_opt.sync.launcher import which_mpirun


def launch(ranks: int, *arguments: str) -> list[str]:
    """The command for this Python on so many ranks, with a core for each."""
    mpirun = which_mpirun() or "mpirun"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-ranks:]))
    return ["taskset", "-c", cores, *[mpirun, "-n", str(ranks)] * (ranks > 1), sys.executable, *arguments]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def result_of(command: list[str]) -> Any:
    """The JSON in the last line that it prints."""
    return json.loads(output_of(command).splitlines()[-1])
