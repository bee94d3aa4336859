"""What a user may choose about a report: a file of its own, or the ``report`` section of a sweep."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from accel_opt.experiment import loading, yaml_reader
from accel_opt.experiment.config import ConfigError
from accel_opt.rl.settings.fields import AnyCase, Number, Real, Section


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _labelled(value: Any) -> Any:
    return {"label": value} if isinstance(value, str) else value


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the bounds must be [low, high], with low below high")
    return bounds


_Text = Annotated[str, Field(min_length=1)]
_Axis = Annotated[Literal["steps", "seconds"], AnyCase]
_MayBeEmpty = BeforeValidator(lambda value: {} if value is None else value)


class FigureSettings(Section):
    name: _Text
    """A key of `metrics.jsonl`."""
    x: _Axis | None = None
    """null: the report's."""
    scale: Annotated[Literal["linear", "log"], AnyCase] = "linear"
    """Of the figure's own axis."""


class LabelSettings(Section):
    where: dict[str, pydantic.JsonValue]
    """Values by dotted or nested key, all of which a setting must have."""
    label: _Text
    """Entries with the same label are one setting across environments."""


class EnvironmentSettings(Section):
    label: _Text | None = None
    bounds: Annotated[tuple[Real, Real], AfterValidator(_rising)] | None = None
    """The scores between which the aggregate normalizes. null: the lowest and the highest of its finished runs."""


class ReportSettings(Section):
    score: _Text | None = None
    """The logged figure or key of the summary by which settings are ranked. null: the return."""
    goal: Annotated[Literal["max", "min"], AnyCase] = "max"
    """Whether a higher or a lower score is better."""
    figures: Annotated[list[Annotated[FigureSettings, BeforeValidator(_named)]], BeforeValidator(_listed)] = []
    """The logged figures that get a picture of their own."""
    x: _Axis = "steps"
    """What those are drawn against."""
    formats: Annotated[list[Annotated[Literal["pdf", "svg"], AnyCase]], BeforeValidator(_listed)] = []
    """In which every picture is written, besides PNG."""
    width: Annotated[float, Field(ge=3, le=20), Number] = 6.5
    """Of the pictures for a paper, in inches."""
    labels: Annotated[list[LabelSettings], BeforeValidator(_listed)] = []
    """Names for settings, in the order in which to show them."""
    environments: Annotated[dict[str, Annotated[EnvironmentSettings, BeforeValidator(_labelled)]], _MayBeEmpty] = {}
    """By id, in the order in which to show them."""
    figure_labels: Annotated[dict[str, _Text], _MayBeEmpty] = {}
    """Names for figures, for the score, and for `steps` and `seconds`."""


def validate_report_settings(data: Any, source: str) -> ReportSettings:
    if not isinstance(data, dict | None):
        raise ConfigError(f"{source} must hold keys and values, such as `formats: [pdf]`.")
    try:
        return ReportSettings.model_validate(data)
    except pydantic.ValidationError as error:
        lines = (f"{source}: {loading.describe(item, ReportSettings)}" for item in error.errors())
        raise ConfigError("\n".join(lines)) from None


def read_report_settings(file: Path) -> ReportSettings:
    """From a YAML file that holds them at its top, or under ``report`` as a sweep file does."""
    try:
        data = yaml_reader.read(file)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if isinstance(data, dict) and "report" in data:
        return validate_report_settings(data["report"], f"{file}: report")
    return validate_report_settings(data, str(file))
