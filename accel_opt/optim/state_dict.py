"""An optimizer's state as a flat dict of numpy arrays, which safetensors can store as it is.

Format 1 has the keys ``format``, ``steps``, ``skipped`` and ``skipped_in_a_row``;
``params/<position>:<name>``; and for the rule ``<rule>/<slot>/<position>:<name>``, or ``<rule>/<slot>``
for a scalar and for any array of a rule that is not elementwise. The state of a callable rule is under
``custom/<position>:<name>``.

Keys under ``sync/`` are optional. They hold what the ranks have yet to pass on, with a row for each rank:
``residual`` for a rounding wire, and ``accumulated``, ``weights`` and ``calls`` for a half-done accumulation.

Format 2 adds what each worker's steps change besides: ``worker/<number>/variable/<position>:<name>`` and
``worker/<number>/random/<name>``. A dict without such entries is written as format 1, which any release can load.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from accel_opt.graph.library import Variable
from accel_opt.optim.built_in import BuiltInRule
from accel_opt.optim.progress import Progress
from accel_opt.optim.rule import Rule, RuleState
from accel_opt.optim.rules import ElementwiseRule
from accel_opt.optim.vector import Joined, Layout, require_numbers

_FORMATS = (1, 2)
_COUNTERS = ("steps", "skipped", "skipped_in_a_row")
_UNSENT, _WORKER = "sync/", "worker/"

StateDict = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """A state dict that fits. It refers to the dict's own arrays."""

    params: Joined
    #: The rule's state.
    vectors: dict[str, Joined]
    others: StateDict
    variables: dict[Variable, np.ndarray]
    counters: dict[str, int]
    #: By number. Format 1 says nothing of any worker, and so leaves what each has as it is.
    workers: dict[int, StateDict]


def _custom_variables(rule: Rule) -> dict[str, Variable]:
    return {f"custom/{position}:{variable.name or ''}": variable for position, variable in enumerate(rule.variables)}


def pack(layout: Layout, rule: Rule, progress: Progress, theta: np.ndarray, state: RuleState) -> StateDict:
    packed = {"format": 1} | {name: getattr(progress, name) for name in _COUNTERS}
    for prefix, value in [("params", theta), *((f"{rule.name}/{slot}", value) for slot, value in state.items())]:
        if prefix == "params" or rule.is_vector(value):
            packed.update(zip((f"{prefix}/{key}" for key in layout.keys), layout.split(value), strict=True))
        else:
            packed[prefix] = value
    packed.update({key: variable.get_value() for key, variable in _custom_variables(rule).items()})
    return {key: np.array(value) for key, value in packed.items()}


def with_workers(packed: StateDict, workers: Mapping[int, StateDict]) -> StateDict:
    entries = {f"{_WORKER}{number}/{key}": value for number, own in workers.items() for key, value in own.items()}
    return packed | entries | {"format": np.array(2)} if entries else packed


def _workers_in(given: Mapping[str, ArrayLike]) -> dict[int, StateDict]:
    workers: dict[int, StateDict] = {}
    for key in filter(lambda key: key.startswith(_WORKER), given):
        number, _, name = key.removeprefix(_WORKER).partition("/")
        if not number.isdecimal():
            raise ValueError(f"The state dict is damaged: {key} has no worker's number.")
        workers.setdefault(int(number), {})[name] = np.asarray(given[key])
    return workers


def unpack(given: Mapping[str, ArrayLike], layout: Layout, rule: Rule, held: RuleState) -> Unpacked:
    """Raises ValueError unless it has the keys and shapes of these parameters and this rule, and sound numbers.

    ``held`` is the rule's present state. An elementwise rule's may lie in a store, and is not needed.
    """
    if np.asarray(given.get("format")).tolist() not in _FORMATS:
        raise ValueError(f"The state dict has format {given.get('format')}; this release reads up to {_FORMATS[-1]}.")
    slots = rule.initial_state(np.zeros(1, layout.dtype)) if isinstance(rule, ElementwiseRule) else held
    custom, others = _custom_variables(rule), {slot: x for slot, x in slots.items() if not rule.is_vector(x)}
    vectors = {slot: f"{rule.name}/{slot}" for slot in slots if slot not in others}
    models = {name: np.array(0) for name in ("format", *_COUNTERS)}
    models |= {f"{rule.name}/{slot}": value for slot, value in others.items()}
    models |= {key: np.asarray(variable.get_value(borrow=True)) for key, variable in custom.items()}
    wanted = {key: (model.shape, model.dtype) for key, model in models.items()}
    for prefix in ("params", *vectors.values()):
        wanted |= {f"{prefix}/{k}": (shape, layout.dtype) for k, shape in zip(layout.keys, layout.shapes, strict=True)}
    arrays = {key: np.asarray(given[key]) for key in given if not key.startswith((_UNSENT, _WORKER))}
    missing, extra = sorted(wanted.keys() - arrays.keys()), sorted(arrays.keys() - wanted.keys())
    if missing or extra:
        raise ValueError(
            f"The state dict is from other parameters or another rule. It lacks {missing[:6]}, "
            f"and has {extra[:6]} in excess."
        )
    unbounded = {*custom, *(f"params/{key}" for key in layout.masks)}
    counts = {*_COUNTERS, f"{rule.name}/t"}
    if not isinstance(rule, BuiltInRule):  # It may begin a running minimum at infinity.
        unbounded.update(f"{rule.name}/{slot}" for slot in others)
    for key, (shape, dtype) in wanted.items():
        require_fitting(arrays[key], shape, dtype, key, finite=key not in unbounded)
        if dtype.kind != "f" and key not in custom and arrays[key].dtype.kind == "f" and key not in counts:
            raise ValueError(f"{key} is {arrays[key].dtype} in the state dict, and {dtype} here.")
        if key in counts and arrays[key] < 0:
            raise ValueError(f"The state dict is damaged: the count {key} is {arrays[key]}.")

    def joined(prefix: str) -> Joined:
        return Joined([arrays[f"{prefix}/{key}"] for key in layout.keys], layout.dtype)

    return Unpacked(
        params=joined("params"),
        vectors={slot: joined(prefix) for slot, prefix in vectors.items()},
        others={slot: arrays[f"{rule.name}/{slot}"].astype(value.dtype) for slot, value in others.items()},
        variables={variable: arrays[key] for key, variable in custom.items()},
        counters={name: int(arrays[name]) for name in _COUNTERS},
        workers=_workers_in(given),
    )


def require_fitting(value: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, key: str, *, finite: bool) -> None:
    if value.shape != shape:
        raise ValueError(f"{key} has shape {value.shape} in the state dict, and {shape} here.")
    require_numbers(value, dtype, f"The state dict's {key}", finite=finite)


def with_unsent(packed: StateDict, unsent: StateDict) -> StateDict:
    return packed | {_UNSENT + name: value for name, value in unsent.items()}


def unsent_in(given: Mapping[str, ArrayLike], layout: Layout) -> StateDict:
    """The entries under ``sync/``, without that prefix, if they fit the parameters and each other."""
    found = {key.removeprefix(_UNSENT): np.asarray(value) for key, value in given.items() if key.startswith(_UNSENT)}
    if found.keys() - {"residual"} not in (set(), {"accumulated", "weights", "calls"}):
        raise ValueError(f"The state dict is damaged: under {_UNSENT} it has {sorted(found)}.")
    ranks = max([1, *(len(value) for value in found.values() if value.ndim)])
    for name, value in found.items():
        shape = {"calls": (), "weights": (ranks,)}.get(name, (ranks, layout.size))
        if value.shape != shape:
            raise ValueError(f"{_UNSENT}{name} has shape {value.shape} in the state dict, and needs {shape}.")
    return found


def require_no_accumulation(given: Mapping[str, ArrayLike]) -> None:
    """For those who could only drop it."""
    if f"{_UNSENT}accumulated" in given:
        raise ValueError(
            "The state dict holds a half-done accumulation, which only ao.Sync(accumulate=...) can go on with. Load it "
            f"there, and close() applies it; or to do without it, delete the keys that begin with {_UNSENT!r}."
        )
