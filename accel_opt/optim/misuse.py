"""Errors that help, for calls that do not fit an optimizer's signature. Many come from habits of accel_rl."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from accel_opt import _checks

_P = ParamSpec("_P")
_S = TypeVar("_S")

_INSTEAD = {
    "update_method_name": "Pass the name as update_method.",
    "n_update_chunks": "Pass strategy=ao.Async(n_update_chunks=...).",
    "sync_period": "Pass strategy=ao.Async(sync_period=...).",
    "layerwise_stats": "Pass statistics=True, and call opt.statistics().",
    "gradient_diversity": "Call opt.gradient_diversity(arrays, per_example_loss).",
    "batch_size": "A step takes batches of any size; PpoOptimizer has minibatch_size.",
}


def explained(method: Callable[Concatenate[_S, _P], None]) -> Callable[Concatenate[_S, _P], None]:
    """Python's own error would count the positional arguments, or name a base class and no alternative."""
    parameters = inspect.signature(method).parameters
    positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    @functools.wraps(method)
    def checked(self: _S, /, *arguments: _P.args, **keywords: _P.kwargs) -> None:
        label = type(self).__name__ + ("" if method.__name__ == "__init__" else f".{method.__name__}")
        if len(arguments) > len(positional):
            names = [name for name in _names(type(self), method.__name__) if name not in positional]
            raise TypeError(
                f"{label} takes only {', '.join(positional)} by position, and got {arguments[len(positional)]!r} "
                f"too. Pass the others by keyword: {', '.join(names)}."
            )
        for name in () if passes_on else keywords.keys() - parameters.keys():
            if name in _INSTEAD:
                raise TypeError(f"{label} takes no {name}. {_INSTEAD[name]}")
            raise TypeError(_checks.unknown(f"argument of {label}:", name, _names(type(self), method.__name__)))
        method(self, *arguments, **keywords)

    return checked


def _names(kind: type, method: str) -> list[str]:
    """Those of the method's arguments, and of the base classes' that it passes on."""
    names: list[str] = []
    for function in (vars(base)[method] for base in kind.__mro__ if method in vars(base)):
        _, *parameters = inspect.signature(function).parameters.values()
        names += [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            break
    return list(dict.fromkeys(names))
