"""The parameters as one flat vector, and the two places where it can live."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph import views
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.residency import Block, Container, require_unowned, to_device
from accel_opt.sync.transports.transport import aligned_zeros


def parameters_of(target: Any) -> list[Variable]:
    """The trainable shared variables of a network or a list, each once."""
    listed = target.get_params(trainable=True) if hasattr(target, "get_params") else target
    if is_variable(listed) or not hasattr(listed, "__iter__"):
        raise TypeError("target must be a list of shared variables, or have get_params(trainable=True).")
    parameters: dict[Container, Variable] = {}
    for position, parameter in enumerate(listed):
        if not is_shared(parameter):
            raise TypeError(f"Parameter {position} ({parameter}) is not a shared variable.")
        if getattr(parameter, "dtype", None) not in ("float32", "float64"):
            raise TypeError(f"Parameter {position} ({parameter}) is {parameter.type}; it must be float32 or float64.")
        parameters.setdefault(Container.of(parameter), parameter)
    if not parameters:
        raise ValueError("target has no trainable parameters.")
    by_dtype = {parameter.dtype: parameter for parameter in parameters.values()}
    if len(by_dtype) > 1:
        raise TypeError(
            f"The parameters share one vector, and so one dtype, but {by_dtype['float32']} is float32 and "
            f"{by_dtype['float64']} is float64. Cast the initial values."
        )
    return list(parameters.values())


class Layout:
    """Where each parameter lies in the vector."""

    def __init__(self, parameters: Sequence[Variable]) -> None:
        self.dtype = np.dtype(parameters[0].dtype)
        self.names: list[str] = [parameter.name or "" for parameter in parameters]
        #: Position and name together, since names may repeat or be missing.
        self.keys = [f"{position}:{name}" for position, name in enumerate(self.names)]
        self.shapes = [np.shape(parameter.get_value(borrow=True)) for parameter in parameters]
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))
        self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
        self.size = ends[-1]

    def split(self, vector: Any) -> list[Any]:
        return [views.part_of(vector, span, shape) for span, shape in zip(self.spans, self.shapes, strict=True)]

    def join(self, parts: Sequence[Any]) -> Any:
        """The parts as one vector, while tracing."""
        return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=self.dtype)


class HostVector:
    """Keeps the shared variables true, by making each a view of one host vector."""

    def __init__(self, parameters: Sequence[Variable], layout: Layout) -> None:
        self._vector = aligned_zeros(layout.size, layout.dtype)
        self._views = list(zip(map(Container.of, parameters), layout.split(self._vector), strict=True))
        self.peek()

    def peek(self) -> np.ndarray:
        for container, view in self._views:
            # Something else has set the variable: `set_value`, a compiled update, another optimizer.
            if container.peek() is not view or container.block is not None:
                require_unowned(container)
                if np.shape(container.value) != view.shape:
                    raise ValueError(
                        f"The parameter {container.name} had shape {view.shape} when the optimizer was initialized, "
                        f"and now has {np.shape(container.value)}."
                    )
                view[...] = container.value
                container.storage[0] = view
        return self._vector

    take = peek

    def put(self, value: Any) -> None:
        np.copyto(self._vector, np.asarray(value))

    def assign(self, vector: np.ndarray) -> None:
        np.copyto(self.peek(), vector)

    def pull(self) -> None:
        """The shared variables are true already."""

    def release(self) -> None:
        """The views are ordinary arrays, and can stay."""


class DeviceVector(Block):
    """Keeps the parameters on the device, where every compiled function finds them."""

    def assign(self, vector: np.ndarray) -> None:
        self._lent.clear()
        self.put(to_device(vector))
        self.pull()


Vector = HostVector | DeviceVector
