"""Chooses Aesara or PyTensor for this process, and hides where the two keep their names."""

import functools
import importlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.experimental

_LIBRARIES = ("aesara", "pytensor")


def _choose() -> str:
    asked = os.environ.get("ACCEL_OPT_GRAPH", "").strip().lower()
    if asked:
        if asked not in _LIBRARIES:
            raise ImportError(f"ACCEL_OPT_GRAPH is {asked!r}; it must be 'aesara' or 'pytensor'.")
        if importlib.util.find_spec(asked) is None:
            raise ImportError(f"ACCEL_OPT_GRAPH is {asked!r}, which is not installed. Install it, or unset that.")
        return asked
    imported = [name for name in _LIBRARIES if name in sys.modules]
    if len(imported) == 2:
        raise ImportError(
            "Both aesara and pytensor are imported, and one library serves a process. "
            "Set ACCEL_OPT_GRAPH to the one that your graphs use."
        )
    if imported:
        return imported[0]
    return "aesara" if importlib.util.find_spec("aesara") else "pytensor"


NAME = _choose()
IS_AESARA = NAME == "aesara"


def module(path: str) -> Any:
    """Import a submodule of the library in use."""
    return importlib.import_module(f"{NAME}.{path}")


# The library warns that it will be slow without a C compiler, which nothing that we compile needs.
logging.getLogger(f"{NAME}.configdefaults").addFilter(lambda record: "g++ not" not in record.getMessage())
lib: Any = importlib.import_module(NAME)
T: Any = module("tensor")

# Importing the library's JAX rules sets jax_enable_x64 for the whole process.
_users_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
jax_dispatch = module("link.jax.dispatch")
_librarys_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
jax.config.update("jax_enable_x64", _users_x64)
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def _widen_own_mode(linker: type) -> None:
    """The library's own ``mode="JAX"`` counts on that setting, so its functions get it while they run."""

    def wide(function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def call(*arguments: object, **keywords: object) -> object:
            with enable_x64(True):
                return function(*arguments, **keywords)

        return call

    convert, compile_ = vars(linker)["fgraph_convert"], vars(linker)["jit_compile"]
    linker.fgraph_convert = wide(convert)  # type: ignore[attr-defined]
    linker.jit_compile = lambda self, function: wide(compile_(self, function))  # type: ignore[attr-defined]


if _librarys_x64 and not _users_x64:
    _widen_own_mode(module("link.jax.linker").JAXLinker)

Variable: TypeAlias = Any
Node: TypeAlias = Any

Apply = module("graph.basic").Apply
Constant = module("graph.basic").Constant
Op: Any = module("graph.op").Op
SharedVariable = module("compile.sharedvalue").SharedVariable
RandomStream = module("tensor.random.utils").RandomStream
softmax = module("tensor.special").softmax
log_softmax = module("tensor.special").log_softmax
disconnected_grad = module("gradient").disconnected_grad
_Variable = module("graph.basic").Variable
_RandomType = module("tensor.random.type").RandomType


def scan(step: Any, sequences: Any, initial: Any) -> Variable:
    """The outputs of the library's scan, for a step without updates."""
    if "return_updates" in inspect.signature(lib.scan).parameters:
        return lib.scan(step, sequences, initial, return_updates=False)
    return lib.scan(step, sequences, initial)[0]


def is_variable(value: object) -> bool:
    """Whether ``value`` is a graph variable. One of the other library is an error."""
    if isinstance(value, _Variable):
        return True
    origin = type(value).__module__.partition(".")[0]
    if origin in _LIBRARIES and origin != NAME:
        raise TypeError(
            f"{value} belongs to {origin}, but this process uses {NAME}. Set ACCEL_OPT_GRAPH={origin}, or "
            "build the graph with `from accel_opt.graph import lib, T`."
        )
    return False


def require_variable(value: object, role: str) -> Variable:
    if not is_variable(value):
        raise TypeError(f"{role} must be a variable of {NAME}, not {type(value).__name__}.")
    return value


def is_shared(value: object) -> bool:
    return is_variable(value) and isinstance(value, SharedVariable)


def is_stream(variable: Variable) -> bool:
    """Whether the variable holds a random generator and not a tensor."""
    return isinstance(variable.type, _RandomType)


def op_name(variable: Variable) -> str | None:
    """The class of the op that makes ``variable``; for an elementwise op, that of its scalar op."""
    if variable.owner is None:
        return None
    op = variable.owner.op
    return type(op.scalar_op if isinstance(op, T.elemwise.Elemwise) else op).__name__
