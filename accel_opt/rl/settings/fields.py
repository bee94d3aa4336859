"""The types of a config's values, and what all of its sections do alike."""

import copy
import re
import typing
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from accel_opt import _user_code, schedules

MOST_STEPS = 1 << 43
NUMBER = r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class _MaybeThousands(float):
    """Written like 100.000, which in much of the world is a hundred thousand."""


def read_number(text: str) -> int | float:
    if re.fullmatch(r"[-+]?[0-9_]+", text):
        return int(text)
    return (_MaybeThousands if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text) else float)(text)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if not isinstance(value, str):
        return value
    if "," in value:
        raise ValueError("a comma could mark decimals or thousands. Write numbers like 0.5 and 100_000")
    return read_number(value.strip()) if re.fullmatch(NUMBER, value.strip()) else value


def _integer(value: Any) -> Any:
    if isinstance(value := _number(value), _MaybeThousands):
        raise ValueError(f"the point in {value:.3f} could mark decimals or thousands. Write counts like 100_000")
    return value


def switch_or_number(value: Any) -> Any:
    return value if isinstance(value, bool) else _number(value)


Number, Integer = pydantic.BeforeValidator(_number), pydantic.BeforeValidator(_integer)
Count = Annotated[int, Field(ge=1, le=MOST_STEPS), Integer]
Whole = Annotated[int, Field(ge=0), Integer]
# Limits on what sizes memory or time. Far beyond any use, they catch a slip before it takes the machine.
Few = Annotated[int, Field(ge=1, le=1 << 12), Integer]
Width = Annotated[int, Field(ge=1, le=1 << 16), Integer]
Many = Annotated[int, Field(ge=1, le=1 << 20), Integer]
Real = Annotated[float, Number]
Positive = Annotated[float, Field(gt=0), Number]
Weight = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
MayNameCode = pydantic.AfterValidator(_user_code.check_form)
Automatic = Annotated[Literal["auto"] | bool, AnyCase]
Decay = Annotated[Literal["constant", "linear", "cosine"], AnyCase]


def _as_written(value: object, check: pydantic.ValidatorFunctionWrapHandler) -> object:
    """pydantic would make plain text of an unquoted word."""
    check(value)
    return copy.deepcopy(value)


#: For a user's own code, which gets them through ``arguments_for``.
Arguments = Annotated[dict[str, pydantic.JsonValue], pydantic.WrapValidator(_as_written)]


def decay(name: str, steps: int) -> schedules.Schedule:
    """A multiplier that stays at 1, or falls to 0 over ``steps``."""
    return schedules.constant() if name == "constant" else getattr(schedules, name)(steps=steps)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_none(cls, data: Any) -> Any:
        """Python's spelling of null, where null is allowed."""
        if not isinstance(data, dict):
            return {} if data is None else data
        optional = [name for name, field in cls.model_fields.items() if type(None) in typing.get_args(field.annotation)]
        return data | {name: None for name in optional if data.get(name) in ("None", "none")}
