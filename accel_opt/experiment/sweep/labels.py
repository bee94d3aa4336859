"""Settings as one line of text, for terminals, tables and legends."""

import json
from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """With line breaks and a terminal's control codes spelled out."""
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def show(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def label(values: Mapping[str, Any]) -> str:
    """Such as ``learning_rate=0.001 seed=2``. A key keeps its sections only where it would be unclear without."""
    ends = [key.rpartition(".")[2] for key in values]
    unclear = {"id", "name", "count", "every_steps"} | {end for end in ends if ends.count(end) > 1}
    names = [key if end in unclear else end for key, end in zip(values, ends, strict=True)]
    return " ".join(f"{printable(name)}={show(value)}" for name, value in zip(names, values.values(), strict=True))


def look_up(data: Any, key: str, default: Any = None) -> Any:
    """The value of a dotted key."""
    for part in key.split("."):
        if not (isinstance(data, dict) and part in data):
            return default
        data = data[part]
    return data
