"""YAML as people mean it.

PyYAML follows YAML 1.1: it reads ``1e-4`` as text, ``12:00:00`` as 43200 and ``no`` as false, and lets a repeated
key win. Here plain scalars are null, true, false, decimal numbers or text, and a repeated key is an error.
A word such as ``no`` or ``None`` remembers that it had no quotes, for those who know what its key takes.
"""

import re
from typing import Any

import yaml

from accel_opt.rl.arguments import UNCLEAR_WORDS, Unquoted
from accel_opt.rl.settings.fields import NUMBER, read_number

MOST_BYTES = 128 * 1024
DEEPEST = 32
#: Counted as if every alias were written out.
MOST_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_WORD = "unquoted"


def _refuse(problem: str, mark: Any) -> Exception:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = 0
        #: The values in each finished node, and how deep they lie.
        self._extents: dict[Any, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        if (tag := getattr(self.peek_event(), "tag", None)) and tag != _TAG + "str":
            raise _refuse(f"the tag {tag.replace(_TAG, '!!')} is not taken. Leave it out, or quote the text", mark)
        too_deep = _refuse(f"values are nested more than {DEEPEST} deep", mark)
        if self._depth >= DEEPEST:
            raise too_deep
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            inner = [self._extents[child] for child in self._children(node)]
            self._extents[node] = 1 + sum(size for size, _ in inner), 1 + max((deep for _, deep in inner), default=0)
        elif node not in self._extents:
            raise _refuse("an alias lies inside its own anchor", mark)
        size, depth = self._extents[node]
        if size > MOST_VALUES:
            raise _refuse(f"aliases expand to more than {MOST_VALUES:,} values", mark)
        if self._depth + depth > DEEPEST:
            raise too_deep
        return node

    @staticmethod
    def _children(node: Any) -> list[Any]:
        if not isinstance(node, yaml.MappingNode):
            return node.value if isinstance(node, yaml.SequenceNode) else []
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refuse("a key must be text", key.start_mark)
            if key.value in seen:
                raise _refuse(f"the key {key.value!r} is repeated", key.start_mark)
            seen.add(key.value)
        return [part for pair in node.value for part in pair]


class _Dumper(yaml.SafeDumper):
    """Quotes any text that this reader or PyYAML's own would take for something else."""

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, Unquoted):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, data, (True, False)), str(data))
        if isinstance(data, str) and not data.isprintable():  # Only double quotes keep every line break as it is.
            return self.represent_scalar(_TAG + "str", data, style='"')
        return super().represent_data(float(data) if isinstance(data, float) else data)


for _name, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?[0-9]+(?:_[0-9]+)*",
    "float": NUMBER,
    "merge": "<<",
    _WORD: f"(?i:{'|'.join(sorted(UNCLEAR_WORDS))})",
}.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
for _name in ("int", "float"):
    _Loader.add_constructor(_TAG + _name, lambda loader, node: read_number(node.value))  # 010 is ten, not eight.
_Loader.add_constructor(_TAG + _WORD, lambda loader, node: Unquoted(node.value))


def read(file: Any) -> Any:
    """The data in a path, or in a package's resource."""
    try:
        with file.open("rb") as stream:
            return parse(stream.read(MOST_BYTES + 1), str(file))
    except OSError as error:
        raise ValueError(f"Cannot read {file}: {error.strerror}.") from None


def parse(text: str | bytes, source: str) -> Any:
    if len(text) > MOST_BYTES:
        raise ValueError(f"{source} is larger than the limit of {MOST_BYTES // 1024} KiB.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{source}{line}: {cause}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}.") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source}: {error}.") from None


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
