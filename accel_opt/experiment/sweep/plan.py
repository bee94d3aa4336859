"""Turns a sweep file into validated trials."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from accel_opt.experiment import loading, yaml_reader
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.sweep import function, grouping, labels, preflight
from accel_opt.experiment.sweep.schema import OWN_KEYS, SweepFile
from accel_opt.experiment.sweep.trial import Trial, identify

_MOST_MESSAGES = 10


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    source: str
    settings: SweepFile
    #: The data of each base, by the name that the file gives it.
    bases: dict[str, dict[str, Any]]
    #: A search has none until it asks for them.
    trials: list[Trial] = dataclasses.field(default_factory=list)
    #: How many combinations were left out for being the same run as an earlier one.
    repeats: int = 0

    def cores(self, trial: Trial) -> int:
        """What a trial asks for. It never gets spare ones: XLA's sums round by its number of threads."""
        return trial.ranks * (self.settings.cores_per_rank or 1 + (trial.run.env.workers if trial.run else 0))

    def context(self, values: dict[str, Any], base: str, ranks: int) -> dict[str, Any]:
        """With the base and the ranks, if those vary."""
        stems_differ = len({Path(each).stem for each in self.bases}) == len(self.bases)
        context = ({"base": Path(base).stem if stems_differ else base} if len(self.bases) > 1 else {}) | values
        return context | ({"ranks": ranks} if len(self.settings.ranks) > 1 else {})

    def trial(self, values: dict[str, Any], base: str | None = None, ranks: int | None = None) -> Trial:
        """By default on the first base and ranks. Raises ConfigError if it is invalid."""
        settings = self.settings
        config: Config | function.FunctionConfig
        base, ranks = base or next(iter(self.bases), ""), ranks or settings.ranks[0]
        if settings.function:
            config = function.configure(settings.function, settings.set | values, self.source)
            dump = config.given()
        else:
            config = _configure(self.bases[base], settings.set, values, self.source)
            preflight.check(config, ranks, self.source)
            dump = config.model_dump(mode="json")
        # As validated, so that 1e-3, 0.001 and "1e-3" are shown alike.
        shown = {key: labels.look_up(dump, key, value) for key, value in values.items() if key != "seed"}
        context = self.context(shown, base, ranks)
        return Trial(identify(config, ranks, context), config, ranks, context)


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

    if settings.function:
        preflight.check_module("function", settings.function, str(source))
    plan = Plan(Path(file.name).stem, str(source), settings, bases)
    if settings.search:
        return plan
    trials = _trials(plan)
    if settings.vectorize is True:
        grouping.require_one_group(trials, str(source))
    trials = grouping.grouped(trials) if settings.vectorize else trials
    return dataclasses.replace(plan, trials=trials, repeats=settings.count() - len(trials))


def _trials(plan: Plan) -> list[Trial]:
    trials: dict[str, Trial] = {}
    faults: dict[str, list[dict[str, Any]]] = {}
    for base, ranks, values in _combinations(plan.settings):
        try:
            trial = plan.trial(values, base, ranks)
            trials.setdefault(trial.id, trial)
        except ConfigError as error:
            faults.setdefault(str(error), []).append(plan.context(values, base, ranks))
    if faults:
        raise ConfigError(_explain(faults, plan.settings.count()))
    return list(trials.values())


def _read(file: Any, source: str) -> SweepFile:
    data = yaml_reader.read(file)
    if not isinstance(data, dict):
        raise ValueError(f"{source} must hold keys and values, such as `base: ppo_cartpole`.")
    if "base" not in data and data.keys() & {"agent", "total_steps"}:
        raise ValueError(f"{source} is a run's config, which `accel-opt train` takes. A sweep names one as its `base`.")
    try:
        calls = any(str(key).lower() == "function" and value is not None for key, value in data.items())
        return SweepFile.model_validate(data, context=OWN_KEYS if calls else None)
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
    for seed, base, ranks, *parts in itertools.product(seeds, settings.base or [""], settings.ranks, *settings.axes()):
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


def _explain(faults: dict[str, list[dict[str, Any]]], count: int) -> str:
    lines = [f"{sum(map(len, faults.values())):,} of {count:,} trials are invalid, so none was started."]
    for message, (first, *others) in itertools.islice(faults.items(), _MOST_MESSAGES):
        lines.append(message)
        if first:
            lines.append(f"  In the trial {labels.label(first)}" + (f", and {len(others):,} more." if others else "."))
    if len(faults) > _MOST_MESSAGES:
        lines.append(f"And {len(faults) - _MOST_MESSAGES:,} other faults.")
    return "\n".join(lines)
