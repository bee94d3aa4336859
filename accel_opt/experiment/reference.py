"""Writes the page of config keys from the schema."""

import json
import typing
from collections.abc import Iterator

from pydantic.json_schema import JsonSchemaValue

from accel_opt.experiment.config import Config
from accel_opt.rl.settings.fields import MOST_STEPS, Section
from accel_opt.rl.settings.mistakes import sections_in, tag_of

_INTRODUCTION = """# Config keys

Counts are global, over all ranks, and "steps" are environment steps. [Runs](runs.md#config-files) explains files and
overrides. A count with no other limit may reach 2⁴³. A run whose network, round or replay cannot fit in memory is
refused at the start, with the keys to lower. This page is generated from the schema."""


def _largest(schema: JsonSchemaValue) -> int | None:
    """The limit on a number, on one that may be null, or on each of a list."""
    inner = schema.get("items") or schema.get("anyOf", [schema])[0]
    return inner.get("maximum")


def _tables(section: type[Section], title: str) -> Iterator[str]:
    rows, inner, schema = [], [], section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        if not field.description:
            inner += [(name, kind) for kind in sections_in(field.annotation)]
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        most = _largest(schema[name])
        limit = f" At most {most:,}." if most and most > 1 and most != MOST_STEPS else ""
        rows.append(f"| `{name}` | {default} | {' '.join(field.description.split())}{listed}{limit} |")
    yield "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])
    for name, kind in inner:
        yield from _tables(kind, f"`{name}`, with `name: {tag_of(kind)}`" if name == "agent" else f"`{name}`")


def page() -> str:
    return "\n\n".join([_INTRODUCTION, *_tables(Config, "Top level")])


if __name__ == "__main__":
    print(page())
