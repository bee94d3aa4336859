"""A config and its overrides as Python gives them. They become text, and are read as the command reads them."""

import inspect
import json
import math
import os
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import JsonValue

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.loading import Text, load_config

Source = str | os.PathLike[str] | Mapping[str, Any]


def read(config: Source, overrides: Mapping[str, Any] | None) -> tuple[Config, str]:
    """The valid config, and the name that its folder has by default."""
    if not isinstance(config, str | os.PathLike | Mapping):
        raise ConfigError(f"config must be a name, a path or a dict, not {config!r:.200}.")
    if not isinstance(overrides, Mapping | None):
        raise ConfigError(
            f"overrides must be a dict such as {{'optimizer.learning_rate': 1e-3}}, not {overrides!r:.200}."
        )
    changes = [f"{key}={_as_yaml(value)}" for key, value in _plain_dict(overrides or {}, ()).items()]
    if isinstance(config, Mapping):
        return load_config(Text(yaml_reader.dump(_plain_dict(config, ()))), changes), "run"
    return load_config(os.fspath(config), changes), Path(config).stem


def _as_yaml(value: JsonValue) -> str:
    """JSON is YAML on one line, which suits a message. But YAML would fold some of the characters that it leaves."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else yaml_reader.dump(value)


def _plain_dict(values: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, JsonValue]:
    for key in values:
        if not isinstance(key, str):
            raise ConfigError(f"{'.'.join(path) or 'The config'} has the key {key!r}, but keys must be text.")
    return {str.__str__(key): _plain(value, (*path, key)) for key, value in values.items()}


def _plain(value: object, path: tuple[str, ...]) -> JsonValue:
    """What a run's config.yaml can hold."""
    key = ".".join(path)
    if len(path) > yaml_reader.DEEPEST:
        raise ConfigError(f"{key:.200} is nested more than {yaml_reader.DEEPEST} deep.")
    if isinstance(value, np.floating):  # By its shortest text, so that float32's 0.1 is the same run as 0.1.
        value = float(str(value))
    elif hasattr(value, "__array__"):
        value = list(array) if (array := np.asarray(value)).ndim else array.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{key} must be a finite number, not {value}.")
    if value is None or isinstance(value, bool | int | float | str):
        return json.loads(json.dumps(value))  # Without its subclass, such as an enum.
    if isinstance(value, Mapping):
        return _plain_dict(value, path)
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*path, str(n))) for n, item in enumerate(value)]
    if inspect.isclass(value) or inspect.isfunction(value):
        return _name_of(value, key)
    raise ConfigError(
        f"{key} is {value!r:.200}, which the run's config.yaml could not hold. "
        "Give numbers, text, lists and dicts, and your own code as a class, a function or 'module:name'."
    )


def _name_of(code: type | types.FunctionType, key: str) -> str:
    name, module = code.__name__, sys.modules.get(code.__module__)
    if getattr(module, name, None) is not code:
        raise ConfigError(
            f"{key} is {name}, which cannot be found by its name when the run resumes. "
            "Define it at the top level of a module or a notebook."
        )
    # A library's next release may move what it defines in a private module, such as optax._src.alias.
    public = code.__module__.partition("._")[0]
    return f"{public if getattr(sys.modules.get(public), name, None) is code else code.__module__}:{name}"
