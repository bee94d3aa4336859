"""The keys of a sweep file."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from accel_opt.experiment import loading
from accel_opt.experiment.report_settings import ReportSettings
from accel_opt.rl.settings.fields import AnyCase, Automatic, Count, MayNameCode, Number, Positive, Real, Section, Whole

MOST_TRIALS = 10_000
#: The context in which to validate a sweep of a user's function.
OWN_KEYS = "own keys"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _spelled(pairs: Iterable[tuple[Any, Any]], spell: Callable[[str], str]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if (name := spell(str(key))) in data:
            raise ValueError(f"{name} is given twice")
        data[name] = value
    return data


def _speller(info: pydantic.ValidationInfo) -> Callable[[str], str]:
    """A function's keys are the user's own, and keep their letter case."""
    return str if info.context == OWN_KEYS else lambda key: loading.assign({}, key, None)


def _leaves(section: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _dotted(section: Any, info: pydantic.ValidationInfo) -> Any:
    """Nested keys, as a config has them, become dotted ones."""
    return _spelled(_leaves(section), _speller(info)) if isinstance(section, dict) else section


def _config_keys(section: Any, info: pydantic.ValidationInfo) -> Any:
    return _spelled(section.items(), _speller(info)) if isinstance(section, dict) else section


def _values(values: Any) -> Any:
    if not (isinstance(values, list) and values):
        raise ValueError("it must be a list of one or more values, such as [1, 2]. A fixed value goes under `set`")
    return values


def _seeds(value: Any) -> Any:
    if isinstance(value, list):
        return value
    try:
        count = pydantic.TypeAdapter(Count).validate_python(value)
    except pydantic.ValidationError:
        raise ValueError("it must be a list of seeds, such as [0, 1, 2], or how many there are, such as 3") from None
    if count > MOST_TRIALS:
        raise ValueError(f"a sweep may have {MOST_TRIALS:,} trials. For the one seed {count}, write [{count}]")
    return list(range(count))


def _option(value: Any) -> Any:
    if value is True:
        return value
    if value is False or not isinstance(value, str | int | float):
        raise ValueError("it must be text, a number, or true for an option without a value")
    # Slurm prints it in listings that have a line for each job.
    if not str(value).isprintable():
        raise ValueError("it must be one line of printable text")
    return str(value)


_Values = Annotated[list[Any], BeforeValidator(_values)]
_Axes = Annotated[dict[str, _Values], BeforeValidator(_dotted)]
_Option = Annotated[Any, BeforeValidator(_option)]


class _Section(Section):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_typed(cls, data: Any) -> Any:
        """Keys may have any letter case. A section whose lines are all commented out reads as null, and is absent."""
        if not isinstance(data, dict):
            return data
        data = _spelled(data.items(), str.lower)
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Distribution(_Section):
    uniform: tuple[Real, Real] | None = None
    log_uniform: tuple[Positive, Positive] | None = None
    integer: tuple[int, int] | None = None
    choice: _Values | None = None

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for _, kind in self) != 1:
            raise ValueError("give exactly one of uniform, log_uniform, integer and choice")
        bounds = self.uniform or self.log_uniform or self.integer
        if bounds and not 0 < bounds[1] - bounds[0] < math.inf:
            raise ValueError("the bounds must be [low, high], with low below high")
        return self

    def at(self, quantile: float) -> Any:
        """The value that has this share of the distribution below it."""
        if self.choice:
            return self.choice[int(quantile * len(self.choice))]
        if self.integer:
            return self.integer[0] + int(quantile * (self.integer[1] - self.integer[0] + 1))
        low, high = self.uniform or self.log_uniform  # type: ignore[misc]
        return self.rounded(low + quantile * (high - low) if self.uniform else low ** (1 - quantile) * high**quantile)

    def value(self, param: float) -> Any:
        """What a drawn number stands for: with a choice, it is the index."""
        return self.choice[int(param)] if self.choice else param

    def rounded(self, value: float) -> float:
        """It is easy to read, and its trial has the same id where `**` differs in the last bit."""
        low, high = self.uniform or self.log_uniform  # type: ignore[misc]
        digits = 6 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
        return min(max(float(f"{value:.{digits}g}"), low), high)


_Keys = Annotated[dict[str, Distribution], Field(min_length=1), BeforeValidator(_config_keys)]


class RandomSearch(_Section):
    samples: Count
    seed: Whole = 0
    keys: _Keys

    def sample(self, number: int) -> dict[str, Any]:
        """A draw hangs on its key and number alone, so more samples or a new numpy leave the earlier ones alone."""
        draws = {key: hashlib.sha256(f"{self.seed} {number} {key}".encode()).digest()[:6] for key in self.keys}
        return {key: self.keys[key].at(int.from_bytes(draw, "big") / 2**48) for key, draw in draws.items()}


class SearchSettings(_Section):
    budget: Count
    """How many settings to try."""
    keys: _Keys
    objective: Annotated[str, Field(min_length=1)] = "eval_return_mean"
    """The figure to improve, taken over a setting's seeds."""
    goal: Annotated[Literal["max", "min"], AnyCase] = "max"
    at_once: Count = 8
    """Settings that are asked for together."""
    prune_at: Annotated[list[Annotated[float, Field(gt=0, lt=1), Number]], BeforeValidator(_listed)] | None = None
    """The shares of a run at which a setting below the median stops. null: 0.25 and 0.5, with `eval.every_steps`."""
    fresh_seeds: Count = 5
    """On how many other seeds the best setting is run in the end."""
    baseline: bool = False
    """Run the base on those too."""
    seed: Whole = 0
    """That of the sampler."""


class SlurmSettings(_Section):
    minutes: Count = 240
    """The time limit of a job. A trial that needs longer saves, and is queued again."""
    save_seconds: Annotated[Count, Field(le=65_535)] = 90
    """How long before that limit a trial is told to save."""
    at_once: Count = 256
    """How many jobs of an array may run at a time."""
    gpus: Whole | None = None
    """For each trial. By default one for each rank with `device: gpu`, and otherwise none."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")], _Option] = {}
    """Long options of sbatch, without their dashes."""

    @pydantic.field_validator("options")
    @classmethod
    def _not_ours(cls, options: dict[str, Any]) -> dict[str, Any]:
        fixes = {"time": "slurm.minutes", "signal": "slurm.save_seconds", "array": "slurm.at_once"}
        fixes |= {"cpus-per-task": "cores_per_rank", "gpus-per-node": "slurm.gpus"}
        fixes |= dict.fromkeys(["nodes", "ntasks", "ntasks-per-node"], "ranks")
        options = {name.replace("_", "-"): value for name, value in options.items()}
        for name in options:
            if name in fixes or name in ("job-name", "output", "error", "wrap"):
                raise ValueError(f"the sweep sets {name} itself" + (f". Use {fixes[name]}" if name in fixes else ""))
        return options

    @pydantic.model_validator(mode="after")
    def _time_to_train(self) -> Self:
        # Slurm may send its signal up to a minute early.
        if self.minutes * 60 <= self.save_seconds + 60:
            raise ValueError("minutes must exceed save_seconds by more than a minute, or no time is left to train")
        return self


class SweepFile(_Section):
    format: Literal[1] = 1
    base: Annotated[list[str], BeforeValidator(_listed)] = []
    function: Annotated[str, MayNameCode] | None = None
    set: Annotated[dict[str, Any], BeforeValidator(_dotted)] = {}
    grid: _Axes = {}
    zip: Annotated[list[_Axes], BeforeValidator(_listed)] = []
    random: RandomSearch | None = None
    search: SearchSettings | None = None
    seeds: Annotated[list[Whole], Field(min_length=1), BeforeValidator(_seeds)] | None = None
    ranks: Annotated[list[Count], Field(min_length=1), BeforeValidator(_listed)] = [1]
    vectorize: Automatic = "auto"
    cores_per_rank: Count | None = None
    trials_per_gpu: Count = 1
    slurm: SlurmSettings = SlurmSettings()
    report: ReportSettings = ReportSettings()

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.base) == (self.function is not None):
            raise ValueError("Give base or function, not both" if self.base else "base is missing, or a function")
        if self.function is not None and ":" not in self.function:
            raise ValueError(f"function is {self.function!r}: it must look like module:name")
        return self

    @pydantic.model_validator(mode="after")
    def _searches_alone(self) -> Self:
        if not self.search:
            return self
        others = {
            "grid": self.grid,
            "zip": self.zip,
            "random": self.random,
            "base": self.base[1:],
            "ranks": self.ranks[1:],
        }
        for name in filter(others.get, others):
            raise ValueError(
                f"search finds one best setting, so {name} cannot vary beside it. Use a choice in search.keys"
            )
        if "seed" in self.search.keys:
            raise ValueError("search.keys has seed, which would only find a lucky one. Use seeds")
        if not self.function and any(key.partition(".")[0] == "eval" for key in self.search.keys):
            raise ValueError("search.keys has a key of eval, which changes what a score means. Put it under set")
        if self.function and self.search.prune_at:
            raise ValueError("search.prune_at needs runs that can pause, which a function's cannot")
        return self

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for group in self.zip:
            if len({len(values) for values in group.values()}) > 1:
                lengths = ", ".join(f"{key} has {len(values)}" for key, values in group.items())
                raise ValueError(f"The lists under zip must be equally long, but {lengths}")
        places = [("set", self.set), ("grid", self.grid), *(("zip", group) for group in self.zip)]
        places += [("random", self.random.keys if self.random else {}), ("seeds", {"seed": 0} if self.seeds else {})]
        places += [("search", self.search.keys if self.search else {})]
        seen: dict[str, str] = {}
        for place, keys in places:
            for key in keys:
                if key in seen:
                    raise ValueError(f"{key} is given by both {seen[key]} and {place}. Keep one")
                seen[key] = place
        if (count := self.count()) > MOST_TRIALS:
            shown = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
            raise ValueError(
                f"This makes {shown} trials, and a sweep may have {MOST_TRIALS:,}. "
                + ("Lower search.budget" if self.search else "Shorten the lists, or move keys from grid to random")
            )
        return self

    def report_data(self) -> dict[str, Any]:
        """For sweep.json. A search's report ranks by its objective."""
        data = self.report.model_dump(mode="json", exclude_defaults=True)
        if self.search and not self.report.score:
            data |= {"score": self.search.objective, "goal": self.search.goal}
        return data

    def count(self) -> int:
        """The number of trials, found without making them."""
        lists: list[list[Any]] = [self.base or [0], self.ranks, self.seeds or [0], *self.grid.values()]
        lists += [next(iter(group.values())) for group in self.zip if group]
        if search := self.search:
            return math.prod(map(len, lists)) * search.budget + search.fresh_seeds * (1 + search.baseline)
        return math.prod(map(len, lists)) * (self.random.samples if self.random else 1)

    def axes(self) -> list[list[dict[str, Any]]]:
        """The assignments along each axis of grid, zip and random. A trial takes one from each."""
        axes = [[{key: value} for value in values] for key, values in self.grid.items()]
        for group in filter(None, self.zip):
            axes.append([dict(zip(group, row, strict=True)) for row in zip(*group.values(), strict=True)])
        if self.random:
            axes.append([self.random.sample(number) for number in range(self.random.samples)])
        return axes
