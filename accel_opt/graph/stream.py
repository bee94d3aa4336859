"""The one way to draw random numbers that both libraries have."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from accel_opt.graph import library
from accel_opt.graph.library import Variable, is_stream
from accel_opt.graph.walk import nodes_in_order


@contextlib.contextmanager
def _without_deprecations() -> Iterator[None]:
    """PyTensor 3 deprecates streams, and the default updates behind them, for an interface that Aesara lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RandomStream is deprecated|Setting default_update|.*Ops will stop")
        yield


class RandomStream(library.RandomStream):
    """The library's stream of random variables: ``RandomStream(seed).normal(0, 1, size=shape)``, and so on."""

    def __init__(self, seed: int | None = None, namespace: Any = None, rng_ctor: Any = None) -> None:
        with _without_deprecations():
            super().__init__(seed, namespace, rng_ctor or np.random.default_rng)

    def gen(self, op: Callable[..., Variable], *arguments: Any, **options: Any) -> Variable:
        """The library's own takes the result for the draw itself, which PyTensor's choice and rayleigh are not."""
        results = []

        def draw(*arguments: Any, rng: Variable, **options: Any) -> Variable:
            results.append(result := op(*arguments, rng=rng, **options))
            if is_stream(result.owner.outputs[0]):
                return result
            return next(node for node in nodes_in_order([result]) if rng in node.inputs).outputs[1]

        with _without_deprecations():
            super().gen(draw, *arguments, **options)
        return results[0]
