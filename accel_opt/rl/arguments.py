"""Turns what a config holds into the arguments of a user's function, by that function's signature.

YAML has no tuples or arrays, and an unquoted ``no`` may be a switch or a word.
"""

import contextlib
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pydantic
from pydantic import JsonValue

from accel_opt import _checks

_SWITCHES = {"yes": True, "on": True, "y": True, "no": False, "off": False, "n": False}
#: The words that are read as ``Unquoted``, in any letter case.
UNCLEAR_WORDS = frozenset({*_SWITCHES, "none"})
_TAG = "accel-opt: unquoted"


class Unquoted(str):
    """One of ``UNCLEAR_WORDS``, written without quotes. With them it is plain text."""


def tagged(value: JsonValue) -> JsonValue:
    """A copy that keeps its ``Unquoted`` words through JSON, if ``untagged`` is the hook that reads it."""
    if isinstance(value, dict):
        return {key: tagged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(tagged, value))
    return {_TAG: value} if isinstance(value, Unquoted) else value


def untagged(mapping: dict[str, JsonValue]) -> object:
    return Unquoted(mapping[_TAG]) if _TAG in mapping else mapping


def arguments_for(written: Mapping[str, JsonValue], key: str, *functions: Callable[..., object]) -> dict[str, Any]:
    """New objects on each call. ``key`` is their place in a config. The first function that names one decides."""
    hints: dict[str, object] = {}
    for function in reversed(functions if written else ()):
        hints |= _hints(function)
    return {str(name): _read(value, hints.get(name, Any), f"{key}.{name}") for name, value in written.items()}


def checked_arguments(
    written: Mapping[str, JsonValue], key: str, function: Callable[..., object], given: int
) -> dict[str, Any]:
    """The same, held to the function's names and annotations. So many of its arguments are ``given`` by position."""
    arguments, signature = arguments_for(written, key, function), inspect.signature(function)
    every = list(signature.parameters.values())[given:]
    named = {each.name: each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    for name, value in arguments.items():
        if name not in named and all(each.kind is not each.VAR_KEYWORD for each in every):
            raise ValueError(_checks.unknown("key", f"{key}.{name}", [f"{key}.{known}" for known in named]))
        if name in named and (hint := _annotation(named[name], function, include_extras=True)):
            model = pydantic.create_model(name, __config__={"arbitrary_types_allowed": True}, value=(hint, ...))
            try:
                arguments[name] = vars(model(value=value))["value"]
            except pydantic.ValidationError as error:
                raise ValueError(f"{key}.{name} is {value!r:.200}: {error.errors()[0]['msg']}.") from None
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ValueError(f"{key}.{name} is missing.")
    return arguments


def _hints(function: Callable[..., object]) -> dict[str, object]:
    """By parameter: its annotation, or else its default's type. ``**kwargs`` are taken to go to a base class."""
    hints: dict[str, object] = {}
    for each in function.__mro__ if inspect.isclass(function) else [function]:
        try:
            parameters = inspect.signature(each.__init__ if inspect.isclass(each) else each).parameters.values()
        except (TypeError, ValueError):  # It is not written in Python.
            break
        hints = {parameter.name: _hint(parameter, each) for parameter in parameters} | hints
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return hints


def _annotation(parameter: inspect.Parameter, owner: object, *, include_extras: bool = False) -> Any:
    if parameter.annotation is not parameter.empty:
        module = sys.modules.get(getattr(owner, "__module__", ""))
        holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
        with contextlib.suppress(Exception):  # It may be any expression, meant only for a type checker.
            return typing.get_type_hints(holder, vars(module) if module else {}, None, include_extras)["hint"]
    return None


def _hint(parameter: inspect.Parameter, owner: object) -> object:
    if hint := _annotation(parameter, owner):
        return hint
    return Any if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)


def _options(hint: object) -> Iterator[tuple[object, tuple[object, ...]]]:
    """The types that a hint allows, each with its own arguments."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType, typing.Literal):
        for each in map(type, arguments) if origin is typing.Literal else arguments:
            yield from _options(each)
    elif hasattr(origin, "__value__"):  # An alias from a `type` statement.
        yield from _options(origin.__value__)
    else:
        yield origin, arguments


def _read(value: JsonValue, hint: object, key: str) -> object:
    options = dict(_options(hint))
    if isinstance(value, dict):
        inner = (options.get(dict) or options.get(Mapping) or [Any])[-1]
        return {str(name): _read(item, inner, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        kind = next((kind for kind in (list, Sequence, tuple, np.ndarray) if kind in options), list)
        hints = [each for each in options.get(kind, ()) if each is not ...] or [Any]
        items = [_read(item, hints[n % len(hints)], key) for n, item in enumerate(value)]
        return tuple(items) if kind is tuple else np.array(items) if kind is np.ndarray else items
    if not isinstance(value, Unquoted):
        return value
    word, may_be_text = value.lower(), str in options or Any in options
    if word == "none":
        return None if value == "None" or not may_be_text else str(value)
    if bool in options:
        return _SWITCHES[word]
    if str in options or len(word) == 1:
        return str(value)
    raise ValueError(
        f"{key} is {value}, which could be a switch or a word, and no annotation or default says which. "
        f"Write {str(_SWITCHES[word]).lower()}, or '{value}' in quotes."
    )
