"""An optimizer's state as a flat dict of numpy arrays, which safetensors can store as it is.

Format 1 has the keys ``format``, ``steps``, ``skipped`` and ``skipped_in_a_row``;
``params/<position>:<name>``; and for the rule ``<rule>/<slot>/<position>:<name>``, or ``<rule>/<slot>``
for a scalar. The state of a callable rule is under ``custom/<position>:<name>``.

Keys under ``sync/`` are optional. They hold what the ranks have yet to pass on, with a row for each rank:
``residual`` for a rounding wire, and ``accumulated``, ``weights`` and ``calls`` for a half-done accumulation.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from accel_opt.optim.progress import Progress
from accel_opt.optim.rule import Rule, RuleState
from accel_opt.optim.vector import Layout

FORMAT = 1
_COUNTERS = ("steps", "skipped", "skipped_in_a_row")
_UNSENT = "sync/"

StateDict = dict[str, np.ndarray]


def _custom_variables(rule: Rule) -> dict[str, Any]:
    return {f"custom/{position}:{variable.name or ''}": variable for position, variable in enumerate(rule.variables)}


def pack(layout: Layout, rule: Rule, progress: Progress, theta: np.ndarray, state: RuleState) -> StateDict:
    packed = {"format": FORMAT} | {name: getattr(progress, name) for name in _COUNTERS}
    for prefix, value in [
        ("params", theta),
        *((f"{rule.name}/{slot}", value) for slot, value in state.items()),
    ]:
        if value.ndim:
            packed.update(zip((f"{prefix}/{key}" for key in layout.keys), layout.split(value), strict=True))
        else:
            packed[prefix] = value
    packed.update({key: variable.get_value() for key, variable in _custom_variables(rule).items()})
    return {key: np.array(value) for key, value in packed.items()}


def validated(given: Mapping[str, Any], current: StateDict) -> StateDict:
    """``given`` in the dtypes of ``current``, if it has the same keys and shapes."""
    if "format" not in given or int(given["format"]) != FORMAT:
        raise ValueError(f"The state dict has format {given.get('format')}; this release reads format {FORMAT}.")
    given, current = ({k: v for k, v in state.items() if not k.startswith(_UNSENT)} for state in (given, current))
    missing, extra = sorted(current.keys() - given.keys()), sorted(given.keys() - current.keys())
    if missing or extra:
        raise ValueError(
            f"The state dict is from other parameters or another rule. It lacks {missing[:6]}, "
            f"and has {extra[:6]} in excess."
        )
    for key, value in current.items():
        if np.shape(given[key]) != value.shape:
            raise ValueError(f"{key} has shape {np.shape(given[key])} in the state dict, and {value.shape} here.")
    return {key: np.array(given[key], value.dtype) for key, value in current.items()}


def with_unsent(packed: StateDict, unsent: StateDict) -> StateDict:
    return packed | {_UNSENT + name: value for name, value in unsent.items()}


def unsent_in(given: Mapping[str, Any], layout: Layout) -> StateDict:
    """The entries under ``sync/``, without that prefix, if they fit the parameters and each other."""
    found = {key.removeprefix(_UNSENT): np.asarray(value) for key, value in given.items() if key.startswith(_UNSENT)}
    if found.keys() - {"residual"} not in (set(), {"accumulated", "weights", "calls"}):
        raise ValueError(f"The state dict is damaged: under {_UNSENT} it has {sorted(found)}.")
    ranks = max([1, *(len(value) for value in found.values() if value.ndim)])
    for name, value in found.items():
        shape = {"calls": (), "weights": (ranks,)}.get(name, (ranks, layout.size))
        if value.shape != shape:
            raise ValueError(f"{_UNSENT}{name} has shape {value.shape} in the state dict, and needs {shape}.")
    return found


def require_no_accumulation(given: Mapping[str, Any]) -> None:
    """For those who could only drop it."""
    if f"{_UNSENT}accumulated" in given:
        raise ValueError(
            "The state dict holds a half-done accumulation, which only ao.Sync(accumulate=...) can go on with. Load it "
            f"there, and close() applies it; or to do without it, delete the keys that begin with {_UNSENT!r}."
        )


def unpack(
    packed: StateDict, layout: Layout, rule: Rule, progress: Progress, slots: RuleState
) -> tuple[np.ndarray, RuleState]:
    """Restore the counters and a callable's state, and return the vector and the rule's ``slots``."""

    def joined(prefix: str) -> np.ndarray:
        if prefix in packed:
            return packed[prefix]
        return np.concatenate([packed[f"{prefix}/{key}"].ravel() for key in layout.keys])

    for name in _COUNTERS:
        setattr(progress, name, int(packed[name]))
    for key, variable in _custom_variables(rule).items():
        variable.set_value(packed[key])
    return joined("params"), {slot: joined(f"{rule.name}/{slot}") for slot in slots}
