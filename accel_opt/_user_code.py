"""Finds what a config names as `module:name`: a user's own environment, wrapper or update rule."""

import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from accel_opt import _checks

_NOT_THE_USERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parent}{os.sep}", "<")
#: The packages that a config has named. They count as the user's also where they are installed.
_packages: set[str] = set()
#: By module: the folder that importing it changed to.
_folders: dict[str, Path] = {}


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
    """The working folder stays as it is. An error within the module's own code is named with its line."""
    require_module(module)
    if (package := module.partition(".")[0]) != "gymnasium":
        _packages.add(package)
    try:
        with contextlib.chdir(here := Path.cwd()):
            imported = importlib.import_module(module)
            if Path.cwd() != here:
                _folders[module] = Path.cwd()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no module {module!r}.{hiding(module)}") from None
        raise ValueError(f"importing {module} raised {described(error)}") from error
    return imported


def folder_of(text: str) -> Path:
    """The working folder that the module of ``module:name`` expects, once it is imported."""
    return _folders.get(text.partition(":")[0]) or Path.cwd()


def place_of(error: BaseException | None) -> str:
    """The last line of the user's code on the way to the error or to its cause, in brackets after a space; if any."""
    if error is None:
        return ""
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] in _packages
        or not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
    ]
    return place_of(error.__cause__) or "".join(places[-1:])


def described(error: BaseException) -> str:
    """Its message. If it comes from the user's code, whose traceback will not be shown, also its type and place."""
    place = place_of(error)
    return str(error) if place in str(error) else f"{type(error).__name__}: {error}{place}"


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
    if path == "__main__":
        raise ValueError(
            f"{text} names something in a script or a notebook, and the program that is running has no {name!r}. "
            "Define it here too, or move it into a module and name that."
        )
    if sentence := hiding(path):
        raise ValueError(f"{path} has no {name!r}.{sentence}")
    own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise ValueError(_checks.unknown(f"function or class of {path}:", name, own))
