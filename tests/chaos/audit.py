"""Reads a run's folder without the code under test, and says what is wrong with it."""

import contextlib
import hashlib
import itertools
import json

import numpy as np
import safetensors.numpy

from tests.chaos.layouts import CHECKPOINT_STEPS, TOTAL_STEPS


class Violation(Exception):
    """The product has broken a promise."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def _is_whole(checkpoint):
    try:
        parts = json.loads((checkpoint / "manifest.json").read_bytes())["parts"]
        digests = {name: hashlib.sha256((checkpoint / f"{name}.safetensors").read_bytes()) for name in parts}
    except (OSError, ValueError):
        return False
    return all(digests[name].hexdigest() == part["sha256"] for name, part in parts.items())


def checkpoints(folder):
    """By their steps, oldest first."""
    return {int(path.name[5:]): path for path in sorted(folder.glob("checkpoints/step_*"))}


def last_complete(folder):
    return max((steps for steps, path in checkpoints(folder).items() if _is_whole(path)), default=0)


def rows(folder):
    with contextlib.suppress(FileNotFoundError):
        return list(map(json.loads, (folder / "metrics.jsonl").read_text().split("\n")[:-1]))
    return []


def logged_steps(folder):
    return max((row["steps"] for row in rows(folder)), default=0)


def summary(folder):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((folder / "summary.json").read_bytes())
    return {}


def require_sound(folder, truncated, earlier, may_lag):
    """Of a run that is not going. ``earlier`` is the step that it started from."""
    for path in checkpoints(folder).values():
        require(_is_whole(path) or path in truncated, f"{path} has a checkpoint's name, but is incomplete")
        if _is_whole(path):
            state = safetensors.numpy.load_file(path / "team.safetensors")
            require(all(np.isfinite(value).all() for value in state.values()), f"{path} holds NaN or infinity")
    saved, steps = last_complete(folder), [row["steps"] for row in rows(folder)]
    require(saved >= earlier, f"{folder} started from step {earlier}, and now has only step {saved}")
    require(steps == sorted(set(steps)), f"the log of {folder} repeats a step or goes back")
    if saved > earlier and len(steps) > 1 and not may_lag:  # The last row may have come just before its save.
        require(steps[-2] // CHECKPOINT_STEPS <= saved // CHECKPOINT_STEPS, f"{folder} missed a checkpoint")


def result(folder):
    """All that two runs must share to be the same: the log without its times, the scores, and every saved byte."""
    records, timed = [*rows(folder), summary(folder)], ("time", "slow_rank")
    untimed = [{key: value for key, value in r.items() if "second" not in key and key not in timed} for r in records]
    return untimed, json.loads((checkpoints(folder)[last_complete(folder)] / "manifest.json").read_bytes())["parts"]


def require_finished(folder, reference):
    steps, updates = summary(folder)["steps"], [row["updates"] for row in rows(folder)]
    require(TOTAL_STEPS <= steps == last_complete(folder), f"{folder} is done at step {steps} without its checkpoint")
    require(all(a <= b for a, b in itertools.pairwise(updates)), f"the optimizer of {folder} forgot updates")
    litter = [*folder.glob("checkpoints/.step_*"), *folder.glob(".*.partial")]
    require(not litter, f"{folder} keeps the remains of a save: {litter}")
    require(reference in (None, result(folder)), f"{folder} ended differently from the run that nothing harmed")
