"""Givens, updates and default updates, resolved into one new value for each shared variable."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from accel_opt.graph.library import T, Variable, is_shared, is_stream, is_variable, require_variable
from accel_opt.graph.residency import Container
from accel_opt.graph.subgraph import age_rank, made_in_blocks
from accel_opt.graph.walk import roots, substitute

Pairs: TypeAlias = Mapping[Variable, Any] | Iterable[tuple[Variable, Any]] | None


def as_mapping(pairs: Pairs, role: str) -> dict[Variable, Variable]:
    """Updates or givens as a dict, with each value of its key's type."""
    if is_variable(pairs) or not isinstance(pairs, Iterable | None):
        raise TypeError(f"{role} must be a dict or a list of pairs, not {pairs!r}.")
    mapping: dict[Variable, Variable] = {}
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs or ():
        if is_variable(pair) or not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:
            raise TypeError(f"{role} must be a dict or a list of pairs (variable, value), but it holds {pair!r}.")
        key, value = pair
        require_variable(key, f"Each key of {role}")
        if key in mapping:
            raise ValueError(f"{role} has two entries for {key}.")
        if key in made_in_blocks:
            raise ValueError(
                f"{role} cannot replace {key}, which was made inside a recomputed or reversible block. Make it "
                "before the block."
            )
        if not is_stream(key):
            value = value if is_variable(value) else T.as_tensor_variable(np.asarray(value, key.dtype))
            # `w - 0.1 * g` is float64 under the default flags, and is meant for a float32 `w` all the same.
            if np.can_cast(value.dtype, key.dtype, "same_kind"):
                value = value.astype(key.dtype)
        try:
            mapping[key] = key.type.filter_variable(value, allow_convert=True)
        except TypeError as error:
            raise TypeError(f"In {role}, {key} is {key.type} but its value is {value.type}.") from error
    return mapping


def resolve(
    arguments: Collection[Variable],
    outputs: Sequence[Variable],
    explicit: Mapping[Variable, Variable],
    givens: Mapping[Variable, Variable],
    no_default_updates: bool | Collection[Variable],
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """The outputs and all updates with the givens in them. No two of the updated variables are clones."""
    for variable in explicit:
        if not is_shared(variable):
            raise TypeError(f"Only shared variables can be updated, and {variable} is not one.")
    results = substitute([*outputs, *explicit.values()], givens)
    changes = dict(zip(explicit, results[len(outputs) :], strict=True))
    skipped, fresh = _skipped(no_default_updates), results
    while fresh and no_default_updates is not True:  # A default update may bring in further shared variables.
        pending = {
            variable: variable.default_update
            for variable in filter(is_shared, roots(fresh, arguments))
            if variable.default_update is not None and variable not in changes and Container.of(variable) not in skipped
        }
        fresh = substitute(list(as_mapping(pending, "default updates").values()), givens)
        changes.update(zip(pending, fresh, strict=True))
    return results[: len(outputs)], _merged(changes, explicit)


def _skipped(no_default_updates: bool | Collection[Variable]) -> set[Container]:
    if isinstance(no_default_updates, bool):
        return set()
    if not isinstance(no_default_updates, list | tuple | set) or not all(map(is_shared, no_default_updates)):
        raise TypeError(
            f"no_default_updates must be True, False or a list of shared variables, not {no_default_updates!r}."
        )
    return set(map(Container.of, no_default_updates))


def _merged(changes: dict[Variable, Variable], explicit: Collection[Variable]) -> dict[Variable, Variable]:
    """Clones have one value between them. Their default updates follow one another, as the clones were made.

    That is how a layer that keeps a running mean through a clone takes in each input that it is applied to.
    """
    families: dict[Container, list[Variable]] = {}
    for variable in changes:
        families.setdefault(Container.of(variable), []).append(variable)
    merged = {}
    for family in families.values():
        first, *later = sorted(family, key=age_rank)
        if later and any(variable in explicit for variable in family):
            raise ValueError(
                f"{first} has an entry in updates, and a clone of it has another or a default update. Keep one of "
                "the two; no_default_updates leaves out a default update."
            )
        value = changes[first]
        for clone in later:
            (value,) = substitute([changes[clone]], {clone: value})
        merged[first] = value
    return merged
