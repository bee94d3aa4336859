"""Lets a user's own module named `sync` live beside our package of that name.

Where the name leads to the user's module it stays theirs. Our package then loads as `accel_opt._sync`, and our modules
get an `__import__` that sends them there. Where it leads to ours, nothing here takes effect.
"""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS = Path(__file__).parent.with_name("sync") / "__init__.py"
_ALIAS = "accel_opt._sync"


def _import(name: str, scope: Any = None, local: Any = None, names: Sequence[str] = (), level: int = 0) -> ModuleType:
    if level or name.partition(".")[0] != "sync":
        return builtins.__import__(name, scope, local, names, level)
    module = builtins.__import__(_ALIAS + name.removeprefix("sync"), scope, local, names)
    return module if names else sys.modules[_ALIAS]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name == _ALIAS:
            return importlib.util.spec_from_file_location(name, _OURS, loader=_Loader(name, str(_OURS)))
        spec = PathFinder.find_spec(name, path) if name.startswith("accel_opt.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def make_room() -> str:
    """Call it before any of our modules imports `sync`. Returns the name under which ours loads."""
    if "sync" in sys.modules:
        file = getattr(sys.modules["sync"], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec("sync"), "origin", None)
    if not _OURS.exists() or (file and Path(file).resolve() == _OURS.resolve()):
        return "sync"
    sys.meta_path.insert(0, _Finder())
    return _ALIAS
