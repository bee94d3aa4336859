"""A driver's state as the parts of a checkpoint, and back."""

import itertools
from collections.abc import Iterator

import numpy as np

from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.metrics import Metrics
from accel_opt.rl.drivers.driver import Driver
from accel_opt.rl.state import State

# A part with this key holds so many environments, along its arrays' first axis. It is named after the first.
_STACKED = "stacked"


def own_parts(driver: Driver, metrics: Metrics) -> Iterator[tuple[str, State]]:
    """This rank's, made as they are written."""
    yield f"rank_{driver.agent.group.number}", {"metrics": metrics.sums, "own_steps": driver.own_steps}
    states, size = driver.env_states(), driver.envs_per_part
    for first in driver.envs[::size]:
        block = list(itertools.islice(states, size))
        if len(block) == 1:
            yield f"env_{first}", block[0]
        else:
            yield (
                f"env_{first}",
                {key: np.stack([env[key] for env in block]) for key in block[0]} | {_STACKED: len(block)},
            )


def restore(driver: Driver, metrics: Metrics, checkpoint: Checkpoint | None, inherited: State) -> list[int]:
    """Returns the environments that did not come back the same. The checkpoint may be from other ranks."""
    if not (checkpoint and checkpoint.has("env_0")):
        driver.begin(checkpoint.read("team") if checkpoint else inherited or None)
        return []
    group = driver.agent.group
    for rank in range(group.number, checkpoint.manifest["ranks"], group.size):
        metrics.add_sums(checkpoint.read(f"rank_{rank}")["metrics"])
    return driver.restore(
        checkpoint.read("team"), _envs(checkpoint, driver.envs), checkpoint.read("rank_0")["own_steps"]
    )


def _envs(checkpoint: Checkpoint, wanted: range) -> Iterator[State]:
    index = wanted.start
    while index < wanted.stop:
        first = next(n for n in range(index, -1, -1) if checkpoint.has(f"env_{n}"))
        part = checkpoint.read(f"env_{first}")
        count = part.pop(_STACKED, None)
        if index >= first + (count or 1):
            raise ValueError(f"The checkpoint {checkpoint.path} lacks environment {index}.")
        for row in range(index - first, min(count or 1, wanted.stop - first)):
            yield {key: array[row, ...] for key, array in part.items()} if count else part
        index = first + (count or 1)
