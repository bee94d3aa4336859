"""Parameter groups: a rate, a decay or a freeze for some of an optimizer's parameters."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _checks
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.residency import Container
from accel_opt.optim.rule import Treatment
from accel_opt.optim.vector import Layout

#: For a parameter of which no group says otherwise.
_DEFAULTS: dict[str, Any] = {"lr_mult": 1.0, "weight_decay": None, "frozen": False}


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterGroup:
    """Settings for some of an optimizer's parameters. One may be in several groups, if they set different things.

    Args:
        params: Shared variables, layers, and patterns of names such as "trunk.*"; or one of those.
        lr_mult: Multiplies the optimizer's learning rate.
        weight_decay: Takes the place of a built-in rule's.
        frozen: They keep their values, and their gradient is 0.
    """

    params: Any
    _: dataclasses.KW_ONLY
    lr_mult: float | None = None
    weight_decay: float | None = None
    frozen: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", tuple(_members(self.params)))
        if not self.params:
            raise ValueError("A group's params is empty.")
        for key in ("lr_mult", "weight_decay"):
            if (value := getattr(self, key)) is not None:
                object.__setattr__(self, key, _checks.real(f"A group's {key}", value))
        if not isinstance(self.frozen, bool | np.bool_ | None):
            raise ValueError(f"A group's frozen must be True or False, not {self.frozen!r}.")


#: Groups, or dicts of their arguments.
GroupList: TypeAlias = Iterable[ParameterGroup | Mapping[str, Any]] | None


def _members(params: Any) -> Iterator[Variable | str]:
    if isinstance(params, str) or is_shared(params):
        yield params
    elif hasattr(params, "get_params"):
        yield from params.get_params(trainable=True)
    elif isinstance(params, Iterable) and not is_variable(params):
        for item in params:
            yield from _members(item)
    else:
        raise TypeError(f"A group's params must be shared variables, layers or patterns of names, not {params!r}.")


def checked_groups(groups: GroupList) -> list[ParameterGroup]:
    if isinstance(groups, Mapping | str) or is_variable(groups) or not isinstance(groups, Iterable | None):
        raise TypeError(f"groups must be a list of ao.ParameterGroup, not {groups!r}.")
    return [_checked(group, f"groups[{position}]") for position, group in enumerate(groups or ())]


def _checked(group: ParameterGroup | Mapping[str, Any], label: str) -> ParameterGroup:
    if isinstance(group, ParameterGroup):
        return group
    if not (isinstance(group, Mapping) and "params" in group):
        raise TypeError(f"{label} must be an ao.ParameterGroup, or a dict with the key 'params', not {group!r}.")
    for key in group.keys() - {"params", *_DEFAULTS}:
        raise ValueError(_checks.unknown(f"key of {label}:", key, _DEFAULTS))
    return ParameterGroup(**group)


def _named(pattern: str, parameters: Sequence[Variable]) -> list[int]:
    names = (parameter.name or "" for parameter in parameters)
    return [position for position, name in enumerate(names) if name == pattern or fnmatch.fnmatchcase(name, pattern)]


def groups_for(own: Sequence[Variable], everyones: Sequence[Variable], groups: GroupList) -> list[ParameterGroup]:
    """One optimizer's share of groups that are given by patterns, for several. A pattern must match for some."""
    checked = checked_groups(groups)
    Groups(checked, everyones)
    shares = [(group, [pattern for pattern in group.params if _named(pattern, own)]) for group in checked]
    return [dataclasses.replace(group, params=patterns) for group, patterns in shares if patterns]


class Groups:
    """What the groups come to for each parameter."""

    def __init__(self, groups: Sequence[ParameterGroup], parameters: Sequence[Variable]) -> None:
        given: list[dict[str, Any]] = [{} for _ in parameters]
        for number, group in enumerate(groups):
            own = {key: value for key in _DEFAULTS if (value := getattr(group, key)) is not None}
            for position in _positions(group, parameters, f"groups[{number}]"):
                for key, value in own.items():
                    if (earlier := given[position].setdefault(key, value)) != value:
                        raise ValueError(
                            f"groups[{number}] sets the {key} of {parameters[position]} to {value}, and an earlier "
                            f"group to {earlier}. No group overrides another, so leave it out of one."
                        )
        settings = [_DEFAULTS | each for each in given]
        self.lr_mults: list[float] = [each["lr_mult"] for each in settings]
        self.decays = [each["weight_decay"] for each in settings]
        self.frozen = [bool(each["frozen"]) for each in settings]
        special = {position: each for position, each in enumerate(settings) if each != _DEFAULTS}
        #: To follow a rule's. It is empty if all parameters are treated alike.
        self.description = f", groups {special}" if special else ""

    def treatment(self, layout: Layout, weight_decay: float, start: int | jax.Array | None, length: int) -> Treatment:
        """For the whole vector, or its chunk from ``start``. ``weight_decay`` is the rule's own."""

        def spread(values: Sequence[Any], dtype: np.dtype) -> Any:
            if len(set(values)) == 1:
                return values[0]
            runs = itertools.groupby(zip(values, layout.spans, strict=True), lambda pair: pair[0])
            parts = [jnp.full(sum(span.stop - span.start for _, span in run), value, dtype) for value, run in runs]
            if start is None:
                return jnp.concatenate(parts)
            padded = jnp.concatenate([*parts, jnp.zeros(length, dtype)])  # The last chunks may reach past the end.
            return jax.lax.dynamic_slice(padded, [jnp.minimum(start, layout.size)], [length])

        decays = [weight_decay if decay is None else decay for decay in self.decays]
        return Treatment(
            spread(self.lr_mults, layout.dtype), spread(decays, layout.dtype), spread(self.frozen, np.dtype(bool))
        )


def _positions(group: ParameterGroup, parameters: Sequence[Variable], label: str) -> Iterator[int]:
    containers = list(map(Container.of, parameters))
    for member in group.params:
        if not isinstance(member, str):
            if Container.of(member) not in containers:
                raise ValueError(f"{label} has {member}, which is not among the optimizer's parameters.")
            yield containers.index(Container.of(member))
        elif found := _named(member, parameters):
            yield from found
        else:
            names = ", ".join(parameter.name or "(unnamed)" for parameter in parameters)
            raise ValueError(f"In {label}, {member!r} matches no parameter. Their names are: {names}.")
