"""A run's config: found by path or name, overridden from the command line, and validated."""

import contextlib
import importlib.resources
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from accel_opt import _checks
from accel_opt.experiment import yaml_reader
from accel_opt.optim.rules import make_rule
from accel_opt.optim.strategies import Async
from accel_opt.rl.settings import AgentSettings, AnyCase, Count, Fraction, Section, Whole


class ConfigError(ValueError):
    """The user has something to mend. The message says what, and needs no traceback."""


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """What goes wrong before a run starts comes from its config or its machine."""
    try:
        yield
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        raise ConfigError(str(error)) from error


class CheckpointSettings(Section):
    every_steps: Count = 100_000
    """Steps between checkpoints. One more is saved at the end."""
    keep: Count = 3
    """How many of the latest to keep."""


class LogSettings(Section):
    every_steps: Count = 2000
    """Steps between rows of `metrics.jsonl`."""


class EvalSettings(Section):
    episodes: Whole = 20
    """Greedy episodes played at the end."""
    max_steps: Count = 27_000
    """An episode is cut off here, and counts with its score so far."""


class AsyncSettings(Section):
    n_update_chunks: Count = 3
    """The pieces of the central vector, each with its own lock."""
    store: Annotated[Literal["auto", "shared_memory", "server"], AnyCase] = "auto"
    """auto is shared memory on one node, and a server across nodes."""
    max_staleness: Whole | None = None
    """Drop a push if more than this many others were applied since its worker's read."""
    sync_period: Count | None = None
    """Adam steps that a worker takes before each push."""
    elastic_period: Count | None = None
    """Local steps between exchanges of elastic averaging."""
    elastic_alpha: Fraction = 0.1
    """The share of the difference that such an exchange moves."""


class Config(AgentSettings):
    format: Literal[1] = 1
    """The version of this file format."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """auto is a GPU if JAX has one."""
    asynchronous: AsyncSettings = AsyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    eval: EvalSettings = EvalSettings()

    def async_strategy(self, connect: str | None = None, keys: Path | None = None) -> Async:
        """Its label holds what is global to the run, so that a server and its workers cannot differ in that."""
        label = (
            f"total_steps={self.total_steps} env.id={self.env.id} agent.name={self.agent.name} "
            f"optimizer.learning_rate={self.optimizer.learning_rate} optimizer.schedule={self.optimizer.schedule}"
        )
        return Async(**self.asynchronous.model_dump(), connect=connect, keys=keys, label=label)


def shipped() -> dict[str, Any]:
    """The configs that come with the package, by name."""
    try:
        folder: Any = importlib.resources.files("accel_opt.configs")
    except ModuleNotFoundError:  # A checkout that is on the path without being installed.
        folder = Path(__file__).parents[2] / "configs"
    return {file.name.removesuffix(".yaml"): file for file in folder.iterdir() if file.name.endswith(".yaml")}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """``source`` is a path or a shipped config's name; each override is ``dotted.key=value``."""
    file = Path(source) if Path(source).is_file() else shipped().get(str(source).removesuffix(".yaml"))
    if file is None:
        raise ConfigError(f"There is no file {source}. {_checks.unknown('config', str(source), shipped())}")
    try:
        data = yaml_reader.parse(file.read_bytes(), str(source))
        if not isinstance(data, dict):
            raise ValueError(f"{source} must hold keys and values, such as `total_steps: 100000`.")
        for override in overrides:
            _apply(data, override)
        config = Config.model_validate(data)
        make_rule(config.optimizer.update_method, config.optimizer.update_method_args)
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(f"{source}: {_describe(item)}" for item in error.errors())) from None
    except (ValueError, OSError) as error:
        raise ConfigError(str(error)) from None
    return config


def _apply(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *sections, last = key.strip().split(".")
    if not (equals and last and all(sections)):
        raise ValueError(f"The override {override!r} must look like key=value, such as optimizer.learning_rate=1e-3.")
    for section in sections:
        if not isinstance(data.get(section) or {}, dict):
            raise ValueError(f"The override {override!r} looks inside {section!r}, which has no keys.")
        data[section] = dict(data.get(section) or {})  # A copy, as YAML's aliases may share the original.
        data = data[section]
    data[last] = yaml_reader.parse(text, f"The override {override!r}")


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def _describe(error: Any) -> str:
    """One of pydantic's errors, in terms of dotted keys."""
    section: type[Section] = Config
    path, rest = [], iter(error["loc"])
    for part in rest:
        path.append(str(part))
        if part in section.model_fields and (inner := list(sections_in(section.model_fields[part].annotation))):
            # After a key that takes one of several sections, pydantic puts the name of the one chosen.
            name = next(rest, None) if len(inner) > 1 else None
            section = next((s for s in inner if name and s.model_fields["name"].annotation == Literal[name]), inner[0])
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        return _checks.unknown("key", key, [".".join([*path[:-1], name]) for name in section.model_fields])
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"].startswith("union_tag"):
        return f"{key}.name must be a2c, dqn or ppo, not {error['input'].get('name')!r}."
    message = error["msg"].removeprefix("Value error, ")
    value = "" if isinstance(error["input"], dict) else f" is {error['input']!r}"
    return f"{key}{value}: {message}." if key else f"{message}."
