"""From an optimizer's ``update_method`` to its rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from accel_opt.optim.built_in import BuiltInRule
from accel_opt.optim.custom_rule import CustomRule
from accel_opt.optim.groups import Groups, ParameterGroup
from accel_opt.optim.objective import Objective
from accel_opt.optim.optax_rule import OptaxRule, Transformation, is_transformation, transformation_from
from accel_opt.optim.rule import Rule
from accel_opt.optim.rules import make_rule

UpdateMethod: TypeAlias = str | Transformation | Callable[..., Any]
#: Makes the rule, once the loss and the parameters are known.
RuleMaker: TypeAlias = Callable[[Objective, Groups], Rule]


def rule_maker(method: UpdateMethod, arguments: Mapping[str, Any], groups: Sequence[ParameterGroup]) -> RuleMaker:
    """It raises now for whatever can be seen without the loss."""
    if isinstance(method, str):
        rule: BuiltInRule = make_rule(method, arguments)
        return lambda objective, groups: rule
    if any(group.weight_decay is not None for group in groups):
        raise ValueError(
            "A group's weight_decay takes the place of a built-in rule's, and cannot reach into this update_method. "
            "Decay within the method: optax.add_decayed_weights takes a mask."
        )
    if is_transformation(method):
        if arguments:
            raise ValueError(
                f"update_method_args has {', '.join(arguments)}, but the optax transformation is made already. "
                "Give them to the function that makes it."
            )
        return lambda objective, groups: OptaxRule(method, objective.layout)
    if not callable(method):
        raise TypeError(f"update_method must be a rule's name, an optax transformation or a callable, not {method!r}.")
    if transformation := transformation_from(method, arguments):
        return lambda objective, groups: OptaxRule(transformation, objective.layout)
    return lambda objective, groups: CustomRule(method, arguments, objective, groups)
