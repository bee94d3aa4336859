"""Starts the processes that are measured."""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from accel_opt.sync.launcher import which_mpirun
from accel_opt.sync.placement import allowed_cores


def launch(ranks: int, *arguments: str, cores: Sequence[int] = ()) -> list[str]:
    """The command for this Python on so many ranks: on ``cores``, or else with a core for each."""
    launcher = [which_mpirun() or "mpirun", "-n", str(ranks)] if ranks > 1 else []
    pinned = ",".join(map(str, cores or allowed_cores()[-ranks:]))
    return ["taskset", "-c", pinned, *launcher, sys.executable, *arguments]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def result_of(command: list[str]) -> Any:
    """The JSON in the last line that it prints."""
    return json.loads(output_of(command).splitlines()[-1])
