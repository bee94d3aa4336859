"""The config of a trial that calls a user's own function."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import copy
from typing import Any, Literal

import pydantic

from accel_opt.experiment import loading
from accel_opt.experiment.config import ConfigError
from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.settings.fields import Arguments, Section, Whole


class FunctionConfig(Section):
    format: Literal[1] = 1
    function: str
    seed: Whole = 0
    settings: Arguments = {}

    def given(self) -> dict[str, Any]:
        """As the function gets them."""
        return arguments_for(self.settings, "settings") | {"seed": self.seed}


def configure(function: str, values: dict[str, Any], source: str) -> FunctionConfig:
    """``values`` are by dotted key, in the user's own letter case."""
    settings: dict[str, Any] = {}
    for key, value in sorted(values.items(), key=lambda item: item[0].count(".")):  # Sections before their keys.
        *sections, last = key.split(".")
        inner = settings
        for section in sections:
            if not isinstance(inner := inner.setdefault(section, {}), dict):
                raise ConfigError(f"{source}: {key} looks inside {section!r}, which has no keys.")
        inner[last] = copy.deepcopy(value)
    if fault := next(loading.unwritable(settings), None):
        raise ConfigError(f"{source}: {ascii(fault[0])[1:-1]} {fault[1]}.")
    try:
        config = FunctionConfig(function=function, seed=settings.pop("seed", 0), settings=settings)
        config.given()
    except pydantic.ValidationError as error:
        raise ConfigError(f"{source}: {loading.describe(error.errors()[0], FunctionConfig)}") from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
    return config
