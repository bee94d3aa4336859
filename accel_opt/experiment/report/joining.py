"""Finds the same setting in several environments: by the user's labels, or else by the values that tell it apart."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from accel_opt import _checks
from accel_opt.experiment.config import ConfigError, by_dotted_key
from accel_opt.experiment.report.groups import Group, default_label, differing_keys, swept_keys, telling_keys, values_of
from accel_opt.experiment.report_settings import LabelSettings
from accel_opt.experiment.sweep import labels

# Runs of two agents are never one setting unless a label says so, even where each has an environment to itself.
_ALWAYS_TELLING = ("function", "agent.name")
_MOST_NAMED = 6


@dataclasses.dataclass(eq=False)
class Setting:
    label: str
    #: Its place among the user's labels. None if it has none of them.
    order: int | None
    #: By environment.
    groups: dict[str, Group] = dataclasses.field(default_factory=dict)
    #: In every picture. None if it is one of too many to tell apart.
    colour: str | None = None


def some(names: Sequence[str]) -> str:
    """A list for a message, which stays short."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def join_groups(groups: Sequence[Group], entries: Sequence[LabelSettings]) -> list[Setting]:
    """Each group is in exactly one of the settings. Those that the user labelled come first, and take that label."""
    labelled = _labelled(groups, entries)
    for setting in labelled:
        for group in setting.groups.values():
            group.label = setting.label
    taken = {group for setting in labelled for group in setting.groups.values()}
    # The name of a base says nothing across environments, since each has bases of its own.
    telling = telling_keys(groups, swept_keys([run for group in groups for run in group.runs]), without=["base"])
    agents = [key for key in _ALWAYS_TELLING if len({values_of(group, [key]) for group in groups}) > 1]
    keys, several = list(dict.fromkeys([*agents, *telling])), len({group.env for group in groups}) > 1
    others: dict[str, Setting] = {}
    for group in groups:
        if group not in taken:
            values, label = values_of(group, keys), default_label(group, keys) if several else group.label
            # In one environment every group stays a setting of its own, whatever its values.
            if values in others and group.env in others[values].groups:
                values += group.label
            others.setdefault(values, Setting(label, None)).groups[group.env] = group
    return [*labelled, *others.values()]


def joining_notes(settings: Sequence[Setting]) -> Iterator[str]:
    """Says where groups were taken for one setting, unasked, although more than their environment differs."""
    joined = [setting for setting in settings if setting.order is None and len(setting.groups) > 1]
    tuned = {setting: set(differing_keys(list(setting.groups.values()))) - {"base"} for setting in joined}
    if names := [setting.label for setting, keys in tuned.items() if keys]:
        keys = sorted(set().union(*tuned.values()))
        yield (
            f"Taken as one setting across environments, although {some(keys)} may differ by environment: "
            f"{some(names)}. Give `labels` to join them otherwise."
        )


def _equal(wanted: Any, value: Any) -> bool:
    return bool(wanted == value) and isinstance(wanted, bool) == isinstance(value, bool)


def _matchable(group: Group) -> dict[str, Any]:
    return group.settings | ({"env.id": group.env} if group.has_env else {})


def _labelled(groups: Sequence[Group], entries: Sequence[LabelSettings]) -> list[Setting]:
    settings: dict[str, Setting] = {}
    owners: dict[Group, Setting] = {}
    values = {group: _matchable(group) for group in groups} if entries else {}
    for entry in entries:
        where = by_dotted_key(entry.where)
        matches = [g for g in groups if all(k in values[g] and _equal(v, values[g][k]) for k, v in where.items())]
        if not matches:
            raise ConfigError(f"The label {entry.label!r} matches no run. {_why_none(where, list(values.values()))}")
        setting = settings.setdefault(entry.label, Setting(labels.printable(entry.label), len(settings)))
        for group in matches:
            if (owner := owners.setdefault(group, setting)) is not setting:
                raise ConfigError(
                    f"The labels {owner.label!r} and {setting.label!r} are ambiguous: both match {group.label} in "
                    f"{group.env}. Add a key to the `where` of one."
                )
            if (other := setting.groups.setdefault(group.env, group)) is not group:
                raise ConfigError(
                    f"The label {entry.label!r} is ambiguous: in {group.env} it matches both {other.label} and "
                    f"{group.label}. Add to its `where` what tells them apart: {some(differing_keys([other, group]))}."
                )
    return list(settings.values())


def _why_none(where: dict[str, Any], groups: Sequence[dict[str, Any]]) -> str:
    for key, wanted in where.items():
        present = [values[key] for values in groups if key in values]
        if not present:
            return _checks.unknown("key", key, {name for values in groups for name in values})
        if not any(_equal(wanted, value) for value in present):
            seen = list(dict.fromkeys(json.dumps(value) for value in present))
            return f"None has {key}: {json.dumps(wanted)}. They have {some(seen)}."
    return f"Each of its values occurs, but never all together: {labels.show(where)}."
