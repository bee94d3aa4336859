"""Finds what a config names as `module:name`: a user's own environment, wrapper or update rule."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from accel_opt import _checks


def check_form(text: str) -> str:
    """``text``, unless it has a colon with anything but a module's name before it."""
    module, colon, name = text.partition(":")
    if colon and (module.endswith(".py") or "/" in module):
        dotted = ".".join(part for part in module.removesuffix(".py").split("/") if part.strip("."))
        raise ValueError(f"a module goes before the colon, not a file: from the working folder, {dotted}:{name}")
    if colon and not (all(module.split(".")) and name and ":" not in name):
        raise ValueError("it must look like module:name")
    return text


def require_module(module: str) -> None:
    """Raise ValueError unless the module's top package can be found. Nothing is imported."""
    package, here = module.partition(".")[0], Path.cwd()
    if package not in sys.modules and not importlib.util.find_spec(package):
        raise ValueError(
            f"there is no module {package!r}, installed or in the working folder {here}. "
            "Run the command in the folder that holds it, or add that folder to PYTHONPATH."
        )


def import_module(module: str) -> ModuleType:
    """An error within the module's own code keeps its traceback."""
    require_module(module)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"there is no module {module!r}.{hiding(module)}") from None


def hiding(module: str) -> str:
    """A sentence, if an installed module was taken in place of the user's file of the same name."""
    package = module.partition(".")[0]
    taken = getattr(sys.modules.get(package), "__file__", None)
    for own in (Path(f"{package}.py"), Path(package, "__init__.py")):
        if own.is_file() and not (taken and own.resolve() == Path(taken).resolve()):
            return f" The installed module {package!r} hides {own} in the working folder: rename yours."
    return ""


def find(text: str) -> Callable[..., Any]:
    """The function or class that ``module:name`` names."""
    path, _, name = text.partition(":")
    module = import_module(path)
    if callable(found := getattr(module, name, None)):
        return found
    if sentence := hiding(path):
        raise ValueError(f"{path} has no {name!r}.{sentence}")
    own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise ValueError(_checks.unknown(f"function or class of {path}:", name, own))
