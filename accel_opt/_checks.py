"""Checks of arguments, with messages that name the argument and the fix."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for a name that is not among ``known``."""
    known = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Known: {', '.join(known) or 'none'}."


def real(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """``value`` as a float that is at least 0 (above it, if ``positive``) and less than ``below``."""
    value = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < below and (value > 0 or not positive)):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a number {'above' if positive else 'of at least'} 0{limit}, not {value!r}.")
    return float(value)


def count(name: str, value: Any, *, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
