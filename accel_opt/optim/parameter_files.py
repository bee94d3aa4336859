"""Parameters in a safetensors file, each under its name.

Format 1 has one tensor per parameter, and the version under ``accel_opt.parameters`` in the metadata.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from accel_opt._atomic import write_atomically
from accel_opt.graph.library import Variable, is_shared, is_stream, is_variable
from accel_opt.graph.residency import Container
from accel_opt.optim.vector import require_numbers

FORMAT = 1
_FORMAT_KEY = "accel_opt.parameters"


def save_parameters(path: str | os.PathLike[str], target: Any) -> None:
    """Write the current values. After a kill or a full disk, the file is either as it was or complete.

    ``target`` is a list of shared variables with distinct names, an object with ``get_params``, or a dict
    that gives the names. A layer's running statistics go with its parameters.
    """
    tensors = {name: np.array(variable.get_value(), order="C") for name, variable in _by_name(target).items()}
    data, path = safetensors.numpy.save(tensors, {_FORMAT_KEY: str(FORMAT)}), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def load_parameters(path: str | os.PathLike[str], target: Any, *, allow_missing: bool = False) -> list[str]:
    """Set each variable of ``target`` to the tensor of its name, and return the names that were set.

    Other tensors in the file are ignored. A variable that the file lacks is an error, or with
    ``allow_missing`` keeps its value. After an error, nothing has changed.
    """
    variables = _by_name(target)
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            version = (file.metadata() or {}).get(_FORMAT_KEY, str(FORMAT))  # Another program's file has none.
            if version != str(FORMAT):
                raise ValueError(f"{path} has format {version}; this release reads format {FORMAT}. Upgrade it.")
            stored = sorted(file.keys())
            tensors = {name: file.get_tensor(name) for name in variables if name in stored}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    missing = [name for name in variables if name not in tensors]
    if not tensors or (missing and not allow_missing):
        fix = "Pass allow_missing=True to load the others." if tensors else "Pass a dict to load under other names."
        raise ValueError(f"{path} lacks {_some(missing)}. It holds {_some(stored)}. {fix}")
    fitted = {name: _fitted(tensor, variables[name], f"{name} in {path}") for name, tensor in tensors.items()}
    for name, value in fitted.items():
        variables[name].set_value(value)
    return list(fitted)


def _some(names: list[str]) -> str:
    return (", ".join(names[:6]) or "nothing") + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _fitted(tensor: np.ndarray, variable: Variable, label: str) -> np.ndarray:
    shape = np.shape(variable.get_value(borrow=True))
    if tensor.shape != shape:
        raise ValueError(f"{label} has shape {tensor.shape}, but the variable has {shape}.")
    rounds = tensor.dtype.kind == np.dtype(variable.dtype).kind == "f"
    if not (rounds or np.can_cast(tensor.dtype, variable.dtype)):
        raise ValueError(f"{label} is {tensor.dtype}, which a variable of {variable.dtype} cannot hold.")
    require_numbers(tensor, np.dtype(variable.dtype), label, finite=False)
    return tensor.astype(variable.dtype)


def _by_name(target: Any) -> dict[str, Variable]:
    listed = target.get_params(trainable=True) if hasattr(target, "get_params") else target
    if hasattr(target, "get_statistics"):
        listed = [*listed, *target.get_statistics()]
    if is_variable(listed) or not isinstance(listed, Iterable):
        raise TypeError("target must be a list or a dict of shared variables, or have get_params(trainable=True).")
    pairs = listed.items() if isinstance(listed, Mapping) else ((getattr(v, "name", None), v) for v in listed)
    named: dict[str, Variable] = {}
    for position, (name, variable) in enumerate(pairs):
        if not is_shared(variable) or is_stream(variable):
            raise TypeError(f"Parameter {position} ({variable}) is not a shared tensor.")
        if not (isinstance(name, str) and name):
            raise ValueError(f"Parameter {position} has no name. Name it, or pass a dict from names to variables.")
        if Container.of(named.setdefault(name, variable)) is not Container.of(variable):
            raise ValueError(
                f"Two parameters are named {name!r}. Give each layer its own name, or pass a dict from names "
                "to variables."
            )
    if not named:
        raise ValueError("target has no parameters.")
    return named
