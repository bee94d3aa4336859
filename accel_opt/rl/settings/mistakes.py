"""pydantic's errors, in terms of a config's dotted keys."""

import typing
from collections.abc import Iterator
from typing import Any

from accel_opt import _checks
from accel_opt.rl.settings.fields import Section

#: What stands for the name of a section that is named after a user's code.
OWN = "module:Class"


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def tag_of(section: type[Section]) -> str:
    """The ``name`` that chooses this section among others."""
    return next(iter(typing.get_args(section.model_fields["name"].annotation)), OWN)


def locate(error: Any, section: type[Section]) -> tuple[str, type[Section]]:
    """The dotted key of one of pydantic's errors, and the innermost section on the way to it."""
    path, rest = [], iter(error["loc"])
    for part in rest:
        path.append(str(part))
        if part in section.model_fields and (inner := list(sections_in(section.model_fields[part].annotation))):
            # After a key that takes one of several sections, pydantic puts the name of the one chosen.
            name = next(rest, None) if len(inner) > 1 else None
            section = next((s for s in inner if name and tag_of(s) == name), inner[0])
    return ".".join(path), section


def describe(error: Any, root: type[Section]) -> str:
    """One of pydantic's errors, in terms of dotted keys."""
    key, section = locate(error, root)
    if error["type"] == "extra_forbidden":
        parent = key.removesuffix(str(error["loc"][-1]))
        return _checks.unknown("key", key, [parent + name for name in section.model_fields])
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"].startswith("union_tag"):
        if not isinstance(error["input"], dict):
            return f"{key} is {error['input']!r:.200}: it must hold keys and values, with a name among them."
        names = sorted({*map(tag_of, sections_in(root.model_fields[key].annotation))} - {OWN})
        return f"{key}.name must be {', '.join(names)} or your own as {OWN}, not {error['input'].get('name')!r}."
    message = error["msg"].removeprefix("Value error, ")
    value = "" if isinstance(error["input"], dict) else f" is {error['input']!r:.200}"
    return f"{key}{value}: {message}." if key else f"{message}."
