"""The form in which the parts of a run hand over their state."""

from collections.abc import Mapping
from typing import Any

#: Keys are paths such as "replay/frames". Values are numpy arrays, or fit JSON.
State = dict[str, Any]


def nested(prefix: str, state: Mapping[str, Any]) -> State:
    return {f"{prefix}/{key}": value for key, value in state.items()}


def inside(prefix: str, state: Mapping[str, Any]) -> State:
    """Undoes ``nested``."""
    return {key.removeprefix(f"{prefix}/"): value for key, value in state.items() if key.startswith(f"{prefix}/")}
