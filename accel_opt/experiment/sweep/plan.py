"""Turns a sweep file into validated trials, whose ids come from what they run."""

import copy
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from accel_opt.experiment import loading, yaml_reader
from accel_opt.experiment.config import CIRCUMSTANCES, Config, ConfigError
from accel_opt.experiment.sweep import labels, preflight
from accel_opt.experiment.sweep.schema import SweepFile

# What a config's fingerprint leaves out, besides total_steps. Of the strategies, it tells only async apart.
_INERT = (*CIRCUMSTANCES, "strategy")
_MOST_MESSAGES = 10


@dataclasses.dataclass(frozen=True)
class Trial:
    id: str
    config: Config
    ranks: int
    #: What the sweep varies, apart from the seed.
    values: dict[str, Any]

    @property
    def gpus(self) -> int:
        """Those that it can use."""
        return self.ranks * self.config.devices

    @property
    def label(self) -> str:
        return labels.label(self.values | {"seed": self.config.seed})


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    settings: SweepFile
    trials: list[Trial]
    #: How many combinations were left out for being the same run as an earlier one.
    repeats: int

    def cores(self, trial: Trial) -> int:
        """What a trial asks for. It never gets spare ones: XLA's sums round by its number of threads."""
        return trial.ranks * (self.settings.cores_per_rank or 1 + trial.config.env.workers)


def shipped() -> dict[str, Any]:
    """The sweeps that come with the package, by name."""
    return loading.shipped("sweeps")


def load_plan(source: str | Path) -> Plan:
    """``source`` is a path or a shipped sweep's name. Raises ConfigError unless every trial is valid."""
    file = loading.find(source, sweep=True)
    try:
        settings = _read(file, str(source))
        bases = {base: _read_base(base, file, str(source)) for base in settings.base}
    except (ValueError, OSError) as error:
        raise ConfigError(str(error)) from None

    stems_differ = len({Path(base).stem for base in bases}) == len(bases)
    trials: dict[str, Trial] = {}
    faults: dict[str, list[dict[str, Any]]] = {}
    for base, ranks, values in _combinations(settings):
        context = ({"base": Path(base).stem if stems_differ else base} if len(bases) > 1 else {}) | values
        context |= {"ranks": ranks} if len(settings.ranks) > 1 else {}
        try:
            config = _configure(bases[base], settings.set, values, str(source))
            preflight.check(config, ranks, str(source))
        except ConfigError as error:
            faults.setdefault(str(error), []).append(context)
            continue
        # As validated, so that 1e-3, 0.001 and "1e-3" are shown alike.
        dump = config.model_dump(mode="json")
        context |= {key: labels.look_up(dump, key, value) for key, value in values.items()}
        context.pop("seed", None)
        trial = Trial(identify(config, ranks, context), config, ranks, context)
        trials.setdefault(trial.id, trial)
    if faults:
        raise ConfigError(_explain(faults, settings.count()))
    return Plan(Path(file.name).stem, settings, list(trials.values()), settings.count() - len(trials))


def _read(file: Any, source: str) -> SweepFile:
    data = yaml_reader.read(file)
    if not isinstance(data, dict):
        raise ValueError(f"{source} must hold keys and values, such as `base: ppo_cartpole`.")
    if "base" not in data and data.keys() & {"agent", "total_steps"}:
        raise ValueError(f"{source} is a run's config, which `accel-opt train` takes. A sweep names one as its `base`.")
    try:
        return SweepFile.model_validate(data)
    except pydantic.ValidationError as error:
        lines = [f"{source}: {loading.describe(item, SweepFile)}" for item in error.errors()]
        raise ValueError("\n".join(lines[:_MOST_MESSAGES])) from None


def _read_base(base: str, file: Any, source: str) -> dict[str, Any]:
    try:
        return loading.read_config(loading.find(base, file.parent if isinstance(file, Path) else None))
    except ValueError as error:
        raise ValueError(f"{source}: base: {error}") from None


def _combinations(settings: SweepFile) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Seed by seed, so that a sweep that is half done has tried every setting."""
    seeds: list[dict[str, Any]] = [{"seed": seed} for seed in settings.seeds] if settings.seeds else [{}]
    for seed, base, ranks, *parts in itertools.product(seeds, settings.base, settings.ranks, *settings.axes()):
        yield base, ranks, {key: value for part in [*parts, seed] for key, value in part.items()}


def _configure(base: dict[str, Any], fixed: dict[str, Any], values: dict[str, Any], source: str) -> Config:
    data = copy.deepcopy(base)
    name = str(labels.look_up(data, "agent.name")).lower()
    if str(fixed.get("agent.name", name)).lower() != name:
        data.pop("agent", None)  # As with `extends`: one agent's keys mean nothing to another.
    loading.leave_atari(data, (fixed | values).get("env.id"))
    # Sections come before the keys within them, which they would otherwise wipe out.
    for key, value in sorted((fixed | values).items(), key=lambda item: item[0].count(".")):
        try:
            loading.assign(data, key, copy.deepcopy(value))
        except ValueError as error:
            raise ConfigError(f"{source}: {error}") from None
    return loading.validate(data, source)


def identify(config: Config, ranks: int, swept: dict[str, Any]) -> str:
    """A circumstance counts only where it is swept, so saving more often does not start a sweep afresh."""
    prefixes = tuple(f"{key}." for key in swept)
    inert = {
        key: value
        for key, value in config.non_defaults().items()
        if f"{key}.".startswith(prefixes) and key.startswith(_INERT) and value != "async"
    }
    content = json.dumps([config.fingerprint(), config.total_steps, ranks, inert], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def _explain(faults: dict[str, list[dict[str, Any]]], count: int) -> str:
    lines = [f"{sum(map(len, faults.values())):,} of {count:,} trials are invalid, so none was started."]
    for message, (first, *others) in itertools.islice(faults.items(), _MOST_MESSAGES):
        lines.append(message)
        if first:
            lines.append(f"  In the trial {labels.label(first)}" + (f", and {len(others):,} more." if others else "."))
    if len(faults) > _MOST_MESSAGES:
        lines.append(f"And {len(faults) - _MOST_MESSAGES:,} other faults.")
    return "\n".join(lines)
