"""Finds the trials that can share a compiled program."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from accel_opt.experiment.config import ConfigError, digest
from accel_opt.experiment.sharing import obstacle, program_of
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.function import FunctionConfig
from accel_opt.experiment.sweep.trial import Trial


def _program(trial: Trial, *, sure: bool) -> dict[str, object] | str:
    """Or why it can share none."""
    if isinstance(trial.config, FunctionConfig):
        return "function names code of your own"
    return obstacle(trial.config, trial.ranks, trusting=not sure) or program_of(trial.config)


def grouped(trials: Sequence[Trial], *, smallest: int = 2) -> list[Trial]:
    """The same trials, with their groups."""
    programs = (_program(trial, sure=False) for trial in trials)
    groups = [None if isinstance(program, str) else digest(program) for program in programs]
    sizes = collections.Counter(groups)
    return [
        dataclasses.replace(trial, group=group) if sizes[group] >= smallest else trial
        for trial, group in zip(trials, groups, strict=True)
    ]


def require_one_group(trials: Sequence[Trial], source: str) -> None:
    programs = [_program(trial, sure=True) for trial in trials]
    reasons = (why if isinstance(why, str) else _difference(programs[0], why) for why in programs)
    if why := next(filter(None, reasons), None):
        raise ConfigError(f"{source}: vectorize is true, but the trials cannot share one program: {why}. Use auto.")


def _difference(first: Any, other: dict[str, object]) -> str | None:
    key = next((key for key in first | other if first.get(key) != other.get(key)), None)
    return key and f"{key} is {labels.show(first.get(key))} in one, and {labels.show(other.get(key))} in another"
