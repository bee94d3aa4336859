"""From a name or a path to a valid config: ``extends``, overrides, and errors that name the file and the key."""

import dataclasses
import importlib.resources
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pydantic

from accel_opt import _checks
from accel_opt.experiment import migrate, yaml_reader
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.optim.rules import make_rule
from accel_opt.rl.env_ids import is_atari
from accel_opt.rl.settings.env import STICKINESS
from accel_opt.rl.settings.mistakes import describe, locate

MOST_FILES = 16
# The keys inside are the user's own, and keep their letter case and their dots.
_VERBATIM = {"kwargs", "update_method_args"}

#: Which file or override set each dotted key.
Origins = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Text:
    """A config's YAML, which stands for a file in the working folder."""

    text: str

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.text.encode(errors="surrogatepass"))

    def __str__(self) -> str:
        return "The config"


def shipped(*subfolders: str) -> dict[str, Any]:
    """The configs that come with the package, by name."""
    try:
        folder: Any = importlib.resources.files("accel_opt.configs")
    except ModuleNotFoundError:  # A checkout that is on the path without being installed.
        folder = Path(__file__).parents[2] / "configs"
    files = folder.joinpath(*subfolders).iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def find(source: str | Path, beside: Path | None = None, *, sweep: bool = False) -> Any:
    """The file at a path, which is relative to the folder ``beside``; or else the shipped one of that name."""
    kind, named = ("sweep", shipped("sweeps")) if sweep else ("config", shipped())
    try:
        path = (beside or Path()) / Path(source).expanduser()
        file = path if path.is_file() else named.get(str(source).lower().removesuffix(".yaml"))
    except (OSError, RuntimeError, ValueError) as error:  # Too long, forbidden, or in the home of an unknown user.
        raise ConfigError(f"Cannot look for {str(source)!r:.200}: {getattr(error, 'strerror', error)}") from None
    if file is None:
        raise ConfigError(f"There is no file {path}. {_checks.unknown(kind, str(source), named)}")
    return file


def load_config(source: str | Path | Text, overrides: Sequence[str] = ()) -> Config:
    """``source`` is a path or a shipped config's name; each override is ``dotted.key=value``."""
    origins: Origins = {}
    data = read_config(source if isinstance(source, Text) else find(source), origins)
    changes = list(map(_read_override, overrides))
    leave_atari(data, {key: value for _, key, value in changes}.get("env.id"))
    for label, key, value in changes:
        try:
            origins[assign(data, key, value)] = label
        except ValueError as error:
            raise ConfigError(f"{label}: {error}") from None
    config = validate(data, str(source), origins)
    if len(yaml_reader.dump(config.model_dump()).encode()) > yaml_reader.MOST_BYTES:
        raise ConfigError(
            f"{source}, written out, is larger than the limit of {yaml_reader.MOST_BYTES // 1024} KiB, so its run "
            "could not read it back. Give the environment a file's name in place of the data."
        )
    return config


def _read_override(override: str) -> tuple[str, str, object]:
    key, equals, text = override.partition("=")
    label = f"The override {override!r}"
    if not equals:
        raise ConfigError(f"{label} must look like key=value, such as optimizer.learning_rate=1e-3.")
    try:
        return label, ".".join(_parts(key)), yaml_reader.parse(text, "its value")
    except ValueError as error:
        raise ConfigError(f"{label}: {error}") from None


def leave_atari(data: dict[str, Any], env_id: object) -> None:
    """Before ``env_id`` is set: an Atari config's choice of sticky actions means nothing to other environments."""
    env = data.get("env")
    if not (isinstance(env_id, str) and isinstance(env, dict) and isinstance(env.get("kwargs"), dict)):
        return
    if is_atari(str(env.get("id"))) and not is_atari(env_id):
        data["env"] = env | {"kwargs": {key: value for key, value in env["kwargs"].items() if key != STICKINESS}}


def read_config(file: Any, origins: Origins | None = None) -> dict[str, Any]:
    """A file's data, laid over that of the files that it extends."""
    data: dict[str, Any] = {}
    for source, layer in _layers(file, (), []):
        try:
            env = (folded := _folded(layer)).get("env")
            leave_atari(data, env.get("id") if isinstance(env, dict) else None)
            _merge(data, folded, "", source, {} if origins is None else origins)
        except ValueError as error:
            raise ConfigError(f"{source}: {error}") from None
    return migrate.config(data)


def _layers(file: Any, chain: tuple[Path, ...], opened: list[Path]) -> Iterator[tuple[str, dict[str, Any]]]:
    path = Path(str(file)).resolve()
    if path in chain:
        raise ConfigError(f"{file} extends itself: {' -> '.join(step.name for step in (*chain, path))}.")
    opened.append(path)
    if len(opened) > MOST_FILES:
        raise ConfigError(f"{opened[0]} extends more than the limit of {MOST_FILES} files.")
    try:
        data = yaml_reader.read(file)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(data, dict):
        raise ConfigError(f"{file} must hold keys and values, such as `total_steps: 100000`.")
    for value in [data.pop(key) for key in list(data) if str(key).lower() == "extends"]:
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, str):
                raise ConfigError(f"{file}: extends must be a path or a config's name, or a list of them.")
            try:
                found = find(parent, path.parent)
            except ConfigError as error:
                raise ConfigError(f"{file}: extends: {error}") from None
            yield from _layers(found, (*chain, path), opened)
    yield str(file), data


def _parts(key: Any) -> list[str]:
    parts = str(key).strip().split(".")
    if not all(parts):
        raise ValueError(f"{key!r} is not a key. Keys look like optimizer.learning_rate.")
    if len(parts) > yaml_reader.DEEPEST:
        raise ValueError(f"the key {key!r:.60}... has more than {yaml_reader.DEEPEST} parts.")
    lowered = [part.lower() for part in parts]
    end = next((n for n, part in enumerate(lowered, 1) if part in _VERBATIM), len(parts))
    return lowered[:end] + parts[end:]


def _folded(value: Any) -> Any:
    """A copy with the keys in lower case, and the dotted ones nested."""
    if isinstance(value, list):
        return [_folded(item) for item in value]
    if not isinstance(value, dict):
        return value
    data: dict[str, Any] = {}
    for key, item in sorted(value.items(), key=lambda pair: len(_parts(pair[0]))):  # Sections before their keys.
        assign(data, key, item, once=True)
    return data


def assign(data: dict[str, Any], key: str, value: Any, *, once: bool = False) -> str:
    """Set a dotted key, and return it as the schema spells it."""
    *sections, last = parts = _parts(key)
    for section in sections:
        if not isinstance(data.get(section), dict | None):
            raise ValueError(f"{key} looks inside {section!r}, which has no keys.")
        data[section] = dict(data.get(section) or {})  # A copy, as YAML's aliases may share the original.
        data = data[section]
    if once and last in data:
        raise ValueError(f"the key {key!r} is repeated in another spelling.")
    _set(data, last, value if _VERBATIM.intersection(parts) else _folded(value))
    return ".".join(parts)


def _set(data: dict[str, Any], key: str, value: object) -> None:
    """The key moves to the end, since of two spellings of a built-in rule's argument the later counts."""
    data.pop(key, None)
    data[key] = value


def _merge(data: dict[str, Any], layer: dict[str, Any], prefix: str, source: str, origins: Origins) -> None:
    for key, value in layer.items():
        origins[f"{prefix}{key}"] = source
        if not (isinstance(value, dict) and value):
            _set(data, key, value)
            continue
        below = data.get(key)
        if not isinstance(below, dict) or (f"{prefix}{key}" == "agent" and _names_differ(below, value)):
            below = {}
        data[key] = dict(below)
        _merge(data[key], value, f"{prefix}{key}.", source, origins)


def _names_differ(*sections: dict[str, Any]) -> bool:
    return len({str(section["name"]).lower() for section in sections if "name" in section}) > 1


def validate(data: dict[str, Any], source: str, origins: Mapping[str, str] | None = None) -> Config:
    def origin(key: str) -> str:
        found = [label for known, label in (origins or {}).items() if f"{key}.".startswith(f"{known}.")]
        overrides = [label for label in found if label.startswith("The override")]
        return (overrides or found or [source])[-1]

    if fault := next(unwritable(data), None):
        raise ConfigError(f"{origin(fault[0])}: {ascii(fault[0])[1:-1]} {fault[1]}.")
    data = migrate.config(data)
    if isinstance(data, dict) and isinstance(data.get("env"), dict) and "overlap" in data["env"]:
        raise ConfigError(
            f"{origin('env.overlap')}: env.overlap has been removed. Leave it out, which changes no result. "
            "To act while the agent learns, set env.actor_learner=true, with ppo or impala."
        )
    try:
        config = Config.model_validate(data)
    except pydantic.ValidationError as error:
        lines = (f"{origin(locate(item, Config)[0])}: {describe(item, Config)}" for item in error.errors())
        raise ConfigError("\n".join(lines)) from None
    try:
        if not config.optimizer.has_own_rule:
            make_rule(config.optimizer.update_method, config.optimizer.update_method_args)
    except ValueError as error:
        raise ConfigError(f"{origin('optimizer.update_method')}: optimizer.update_method: {error}") from None
    return config


def unwritable(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The keys whose values would not come back from a run's config.yaml, so that it could not resume, and why."""
    key = ".".join(path)
    if len(path) >= yaml_reader.DEEPEST:
        yield key, f"is nested more than {yaml_reader.DEEPEST} deep"
    elif isinstance(value, float) and not math.isfinite(value):
        yield key, "must be a finite number"
    elif any(isinstance(text, str) and re.search("[\ud800-\udfff]", text) for text in (key, value)):
        yield key, "holds bytes that are not UTF-8 text"
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from unwritable(item, (*path, str(name)))
