"""Writes the page of config keys from the schema."""

import json
import typing
from collections.abc import Iterator

from accel_opt.experiment.config import Config
from accel_opt.experiment.loading import sections_in
from accel_opt.rl.settings import Section

_INTRODUCTION = """# Config keys

Counts are global, over all ranks, and "steps" are environment steps. [Runs](runs.md#config-files) explains files and
overrides. This page is generated from the schema."""


def _tables(section: type[Section], title: str) -> Iterator[str]:
    rows, inner = [], []
    for name, field in section.model_fields.items():
        if not field.description:
            inner += [(name, kind) for kind in sections_in(field.annotation)]
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        rows.append(f"| `{name}` | {default} | {field.description}{listed} |")
    yield "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])
    for name, kind in inner:
        tag = typing.get_args(kind.model_fields["name"].annotation) if "name" in kind.model_fields else ()
        yield from _tables(kind, f"`{name}`" + "".join(f", with `name: {value}`" for value in tag))


def page() -> str:
    return "\n\n".join([_INTRODUCTION, *_tables(Config, "Top level")])


if __name__ == "__main__":
    print(page())
