"""What a worker's steps change besides the parameters and the rule: shared variables and random generators."""

import copy
import json
from collections.abc import Mapping

import numpy as np

from accel_opt.graph.residency import Container
from accel_opt.optim.stages import Stages
from accel_opt.optim.state_dict import StateDict, require_fitting


class WorkerState:
    def __init__(self, stages: Stages) -> None:
        rule, computations = stages.arithmetic.rule, stages.computations
        saved = set(map(Container.of, rule.variables))
        changed = dict.fromkeys(c for c in (*stages.objective.writes, *rule.extras) if c not in saved)
        streams = dict.fromkeys(c for each in computations for c in each.writes if c in each.streams)
        variables = [container for container in changed if container not in streams]
        self._variables = {f"variable/{n}:{container.name or ''}": container for n, container in enumerate(variables)}
        self._streams = {f"random/{n}": container for n, container in enumerate(streams)}
        self._generators: dict[str, np.random.Generator] = {}
        alike = {*stages.objective.common, *rule.extras}
        #: The keys of those that any worker may take from another.
        self._common = [key for key, container in (self._variables | self._streams).items() if container in alike]

    def add_generators(self, generators: Mapping[str, np.random.Generator]) -> None:
        self._generators |= {f"random/{name}": generator for name, generator in generators.items()}

    def leave_out_generators(self) -> None:
        """For a caller who seeds them anew before each step."""
        self._streams, self._generators = {}, {}

    def _all_generators(self) -> dict[str, np.random.Generator]:
        return {key: container.value for key, container in self._streams.items()} | self._generators

    def read(self) -> StateDict:
        own = {key: np.array(container.value, order="C") for key, container in self._variables.items()}
        return own | {key: _encoded(generator) for key, generator in self._all_generators().items()}

    def chosen(self, workers: Mapping[int, StateDict], number: int) -> StateDict:
        """The stored entries that are for the worker with this number. Raises ValueError if they do not fit."""
        if not workers:
            return {}
        first = workers[min(workers)]
        if missing := sorted(self._variables.keys() - first.keys()):
            raise ValueError(f"The state dict is from another loss. It lacks {missing[:6]}, which each step updates.")
        own = {key: first[key] for key in self._common if key in first} | workers.get(number, {})
        for key, container in self._variables.items():
            if key in own:
                require_fitting(own[key], np.shape(container.value), np.dtype(container.type.dtype), key, finite=False)
        for key, generator in self._all_generators().items():
            if key in own:
                _restore(copy.deepcopy(generator), own[key], key)
        return own

    def write(self, own: StateDict) -> None:
        for key, container in self._variables.items():
            if key in own:
                container.value = np.array(own[key], container.type.dtype)
        for key, generator in self._all_generators().items():
            if key in own:
                _restore(generator, own[key], key)


def _encoded(generator: np.random.Generator) -> np.ndarray:
    """JSON as bytes: a generator's integers are too large for any dtype."""
    return np.array(bytearray(json.dumps(generator.bit_generator.state, default=np.ndarray.tolist).encode()))


def _restore(generator: np.random.Generator, stored: np.ndarray, key: str) -> None:
    try:
        generator.bit_generator.state = json.loads(stored.tobytes())
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        kind = type(generator.bit_generator).__name__
        raise ValueError(f"The state dict's {key} is damaged, or is not the state of a {kind} generator.") from error
