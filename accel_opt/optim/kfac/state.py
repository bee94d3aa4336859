"""All that K-FAC remembers. It is in shared variables that the rule lists, and so in the optimizer's state dict."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_opt.graph.library import Variable, lib
from accel_opt.optim.kfac.layers import Registered, blocks_of
from accel_opt.optim.vector import Layout


class State:
    """The order and the names of ``variables`` are part of the state dict's format."""

    def __init__(self, layers: Sequence[Registered], layout: Layout) -> None:
        self.layers, self.layout, self.blocks = layers, layout, blocks_of(layers, layout)
        self.variables: list[Variable] = []
        named = {name: size for layer in layers for name, size in layer.factor_sizes.items()}
        self.sizes = list(named.values())

        #: Batches that are in the factors; those left out for not being finite, in all and in a row.
        self.batches, self.skipped, self.skipped_in_a_row = (
            self._add(name, 0, np.int64) for name in ("batches", "skipped", "skipped_in_a_row")
        )
        #: Until there has been a decomposition, steps are cold.
        self.decompositions = self._add("decompositions", 0, np.int64)
        self.natural_steps = self._add("natural_steps", 0, np.int64)
        self.factors = [self._add(f"factor/{name}", np.zeros((size, size))) for name, size in named.items()]
        self.bases = [self._add(f"basis/{name}", np.eye(size)) for name, size in named.items()]
        self.spectra = [
            self._add(f"spectrum/{block.name}", np.ones(math.prod(self.sizes[n] for n in block.factors)))
            for block in self.blocks
        ]
        self.velocities = [
            self._add(f"velocity/{key}", np.zeros(shape)) for key, shape in zip(layout.keys, layout.shapes, strict=True)
        ]

    def _add(self, name: str, value: Any, dtype: Any = None) -> Variable:
        self.variables.append(lib.shared(np.asarray(value, dtype or self.layout.dtype), f"kfac/{name}"))
        return self.variables[-1]
