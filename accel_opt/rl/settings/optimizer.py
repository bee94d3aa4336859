"""A config's `optimizer` section."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from accel_opt import _user_code
from accel_opt.rl.settings.fields import (
    AnyCase,
    Arguments,
    Decay,
    MayNameCode,
    Positive,
    Section,
    Weight,
    switch_or_number,
)

_RULE_ARGUMENTS = pydantic.TypeAdapter(
    dict[str, Annotated[bool | pydantic.FiniteFloat, pydantic.BeforeValidator(switch_or_number)]]
)


class GroupSettings(Section):
    params: Annotated[list[str], pydantic.Field(min_length=1)]
    """Patterns of the parameters' names, such as `*.b`."""
    lr_mult: Weight | None = None
    """Multiplies their learning rate."""
    weight_decay: Weight | None = None
    """Takes the place of a built-in rule's."""
    frozen: bool | None = None
    """Whether they keep their values."""


class OptimizerSettings(Section):
    learning_rate: Positive
    """The rate at the start."""
    schedule: Decay = "constant"
    """How it falls to 0 over `total_steps`."""
    update_method: Annotated[str, MayNameCode] = "adam"
    """A built-in rule, one of optax as `optax:lamb`, or your own as `module:function`. ACKTR has `agent.kfac`."""
    update_method_args: Arguments = {}
    """Its arguments."""
    groups: list[GroupSettings] = []
    """Parameters with settings of their own. Each item has `params`, and any of `lr_mult`, `weight_decay`, `frozen`."""
    grad_norm_clip: Positive | None = None
    """The largest L2 norm of the gradient."""
    compute_dtype: Annotated[Literal["bfloat16"] | None, AnyCase] = None
    """`bfloat16` runs the step's products and convolutions in that. Parameters stay float32."""
    statistics: bool = False
    """Log the gradient and step norms of each parameter."""
    #: As in ``AlgorithmSettings``.
    variable: ClassVar[frozenset[str]] = frozenset({"learning_rate", "schedule", "grad_norm_clip"})

    @property
    def has_own_rule(self) -> bool:
        return ":" in self.update_method

    def rule(self) -> str | Callable[..., Any]:
        """``update_method`` as an optimizer takes it. This imports the user's module; reading a config does not."""
        try:
            return _user_code.find(self.update_method) if self.has_own_rule else self.update_method
        except ValueError as error:
            raise ValueError(f"Cannot load {self.update_method!r} (optimizer.update_method): {error}") from error

    @pydantic.field_validator("update_method")
    @classmethod
    def _built_in_in_any_case(cls, name: str) -> str:
        return name if ":" in name else name.lower()

    @pydantic.field_validator("update_method_args")
    @classmethod
    def _numbers_for_built_in(cls, arguments: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        """A user's own rule gets its arguments as they are written."""
        own = ":" in info.data.get("update_method", ":")
        return arguments if own else _RULE_ARGUMENTS.validate_python({k.lower(): v for k, v in arguments.items()})
