"""Matches stored parameters with a network's by name, and says what does not fit."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from accel_opt.experiment.config import ConfigError
from accel_opt.graph.library import Variable
from accel_opt.rl.state import State

_PARAMETER = re.compile(r"(?:\w*optimizer/)?params/(?P<position>\d+):(?P<name>.*)")
_MOST_LINES = 20
_T = TypeVar("_T")

Shapes = dict[str, tuple[int, ...]]


def stored_parameters(state: State) -> dict[str, np.ndarray]:
    """Those of all optimizers in it."""
    found = sorted(filter(None, map(_PARAMETER.fullmatch, state)), key=lambda key: int(key["position"]))
    return _by_name((key["name"], state[key[0]]) for key in found)


def named(parameters: Iterable[Variable]) -> dict[str, Variable]:
    return _by_name((parameter.name or "", parameter) for parameter in parameters)


def _by_name(pairs: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Those of one name are told apart by their order."""
    values, counts = {}, collections.Counter[str]()
    for name, value in pairs:
        counts[name] += 1
        values[(name or "(unnamed)") + (f" ({counts[name]})" if counts[name] > 1 else "")] = value
    return values


def shapes(values: Mapping[str, np.ndarray | Variable]) -> Shapes:
    return {name: np.shape(x if isinstance(x, np.ndarray) else x.get_value(borrow=True)) for name, x in values.items()}


def require_fit(stored: Shapes, wanted: Shapes, problem: str, fix: str) -> None:
    if lines := list(_misfits(stored, wanted)):
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
        raise ConfigError("\n  ".join([f"{problem}:", *lines]) + f"\n{fix}")


def _misfits(stored: Shapes, wanted: Shapes) -> Iterator[str]:
    for name in wanted | stored:
        if name not in stored:
            yield f"{name} is missing there"
        elif name not in wanted:
            yield f"{name} is extra: there is none here"
        elif stored[name] != wanted[name]:
            yield f"{name} has shape {stored[name]} there, and {wanted[name]} here"
