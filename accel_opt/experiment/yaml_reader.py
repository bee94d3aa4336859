"""YAML as people mean it.

PyYAML follows YAML 1.1: it reads ``1e-4`` as text, ``12:00:00`` as 43200 and ``no`` as false, and lets a repeated
key win. Here plain scalars are null, true, false, decimal numbers or text, and a repeated key is an error.
A word such as ``no`` or ``None`` remembers that it had no quotes, for those who know what its key takes.
"""

import contextlib
import functools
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
# The lines of a config as ``dump`` writes it. On these libyaml, which is much faster, agrees with PyYAML's own parser.
_ATOM = rb"-?\w[\w./+-]{0,100}(?::[\w./+-]{1,100})?"
_SIMPLE_LINE = re.compile(rb" {0,40}(?:- ){0,4}(?:%b:|(?:%b: )?(?:%b|'[\w./+-]*'|\[\]|\{\}))" % (_ATOM, _ATOM, _ATOM))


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


@functools.lru_cache(maxsize=1024)
def _word(text: str) -> Any:
    """What a scalar without quotes means. The runs of a sweep have nearly all of theirs in common."""
    loader = _Loader("")
    return loader.construct_object(yaml.ScalarNode(loader.resolve(yaml.ScalarNode, text, (True, False)), text))


def _simple(node: Any, depth: int = 1) -> Any:
    """The data in libyaml's nodes for simple lines. Any ValueError only means that ``_Loader`` must say more."""
    if depth >= DEEPEST:
        raise ValueError
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _word(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_simple(item, depth + 1) for item in node.value]
    data = {_simple(key): _simple(value, depth + 1) for key, value in node.value}
    if len(data) < len(node.value):
        raise ValueError
    return data


def _is_simple(text: str | bytes) -> bool:
    lines = text.removesuffix(b"\n").split(b"\n") if isinstance(text, bytes) else []
    return bool(lines) and all(map(_SIMPLE_LINE.fullmatch, lines))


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
    if yaml.__with_libyaml__ and _is_simple(text):
        with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
            return _simple(yaml.compose(text, yaml.CBaseLoader))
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
