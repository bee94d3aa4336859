"""Shared variables on the one side, and their values in a learner's state on the other."""

import copy
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.lowering import Static, require_fit
from accel_opt.graph.residency import Container
from accel_opt.optim.state import LearnerState
from accel_opt.optim.vector import Layout


class Variables:
    """Parameters lie in ``state.params``, and the others in ``state.shared``, in the order in which they came."""

    def __init__(self, parameters: Sequence[Variable], layout: Layout, computations: Iterable[Computation]) -> None:
        self._layout = layout
        self._positions = {Container.of(parameter).number: n for n, parameter in enumerate(parameters)}
        #: By key.
        self.containers: dict[str, Container] = {}
        self._keys: dict[int, str] = {}
        self._streams: set[Container] = set()
        self._static: set[Container] = set()
        self._written: set[Container] = set()
        for computation in computations:
            self.add(computation)

    def add(self, computation: Computation) -> None:
        for container in (*computation.reads, *computation.writes):
            if container.number not in self._positions and container.number not in self._keys:
                self._keys[container.number] = key = f"{len(self._keys)}:{container.name or ''}"
                self.containers[key] = container
        self._streams |= computation.streams
        self._static |= computation.static
        self._written.update(computation.writes)

    def copy(self) -> "Variables":
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def key(self, number: int) -> str:
        return self._keys[number]

    def holds(self, container: Container) -> bool:
        return container.number in self._positions or container.number in self._keys

    def written(self, state: LearnerState) -> Scope:
        """The values of those that a graph updates."""
        return {
            self.containers[key].number: x for key, x in state.shared.items() if self.containers[key] in self._written
        }

    def will_write(self, container: Container) -> None:
        self._written.add(container)

    def scope(self, state: LearnerState) -> Scope:
        parts = self._layout.split(state.params)
        scope = {number: parts[position] for number, position in self._positions.items()}
        return scope | {self.containers[key].number: value for key, value in state.shared.items()}

    def updated(self, state: LearnerState, changes: Scope) -> LearnerState:
        params, shared = state.params, dict(state.shared)
        for number, value in changes.items():
            if (position := self._positions.get(number)) is None:
                shared[self._keys[number]] = value
            elif value.shape == (shape := self._layout.shapes[position]):
                params = jax.lax.dynamic_update_slice(params, value.ravel(), [self._layout.spans[position].start])
            else:
                raise ValueError(f"The parameter {self._layout.keys[position]} has shape {shape}, not {value.shape}.")
        return state._replace(params=params, shared=shared)

    def completed(self, state: LearnerState, computation: Computation) -> LearnerState:
        """A state from before ``computation`` was added lacks its variables. It gets them as they stand."""
        used = [self._keys.get(container.number) for container in (*computation.reads, *computation.writes)]
        lacking = {key: self._read(key) for key in used if key and key not in state.shared}
        return state._replace(shared=state.shared | lacking)

    def widened(self, state: LearnerState) -> LearnerState:
        """The state with its shared variables in their own dtypes, for JAX in 64 bits."""
        tensors = {key: c for key, c in self.containers.items() if c not in self._streams and c not in self._static}
        shared = {key: x.astype(tensors[key].type.dtype) if key in tensors else x for key, x in state.shared.items()}
        return state._replace(shared=shared)

    def read(self) -> dict[str, jax.Array]:
        """Copies of the values, in the widths of the caller's JAX."""
        return {key: self._read(key) for key in self.containers}

    def _read(self, key: str) -> jax.Array:
        container = self.containers[key]
        if container in self._streams:
            return jnp.array(np.frombuffer(copy.deepcopy(container.value).bytes(8), np.uint32))
        if container in self._static:
            if container in self._written:
                raise ValueError(f"The shared variable {key} decides a shape, so compiled code cannot update it.")
            return Static(int(container.value))  # type: ignore[return-value]
        require_fit(value := np.asarray(container.value), f"The shared variable {key}")
        return jnp.array(value)

    def write(self, shared: dict[str, jax.Array]) -> None:
        """Only those that can have changed: the state may hold the others rounded, or from before a ``set_value``."""
        for key, value in shared.items():
            if (container := self.containers[key]) not in self._written:
                continue
            if container in self._streams:
                generator = container.value.bit_generator
                generator.state = type(generator)(np.asarray(value)).state
            else:
                container.value = np.array(value, container.type.dtype)

    def reseeded(self, state: LearnerState, key: jax.Array) -> LearnerState:
        names = [name for name in state.shared if self.containers[name] in self._streams]
        if not names:
            return state
        words = jax.random.bits(key, (len(names), 2), np.uint32)
        return state._replace(shared=state.shared | dict(zip(sorted(names), words, strict=True)))
