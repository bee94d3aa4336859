"""Finds out whether the ranks still hold the same parameters, and if not, which rank and which of them."""

import collections
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.residency import wide_types
from accel_opt.optim.marks import checksum_terms
from accel_opt.optim.vector import Layout
from accel_opt.sync import RankError, World


def dissent(checksums: Sequence[Sequence[int]], keys: Sequence[str]) -> dict[int, list[str]]:
    """For each rank that has any, the parameters in which it differs from most. Ties go to the lower rank."""
    usual = [collections.Counter(column).most_common(1)[0][0] for column in zip(*checksums, strict=True)]
    differing = ([key for key, a, b in zip(keys, own, usual, strict=True) if a != b] for own in checksums)
    return {rank: found for rank, found in enumerate(differing) if found}


class ReplicaCheck:
    """One checksum per parameter is computed on the device, and only those travel."""

    def __init__(self, world: World, layout: Layout, period: int | None) -> None:
        self._world, self._layout, self.period = world, layout, period if world.size > 1 else None
        self._checked_at = 0
        self._checksums = jax.jit(self._trace_checksums)

    def _trace_checksums(self, vector: jax.Array) -> jax.Array:
        terms = checksum_terms(vector)
        return jnp.stack([jnp.sum(terms[span], dtype=terms.dtype) for span in self._layout.spans])

    def check_if_due(self, vector: Callable[[], jax.Array | np.ndarray], steps: int) -> None:
        if self.period is None or abs(steps - self._checked_at) < self.period:
            return
        self._checked_at = steps
        with wide_types():
            checksums = np.asarray(self._checksums(vector()))
        if found := dissent(self._world.gather(checksums, name="the comparison of replicas"), self._layout.keys):
            named = "; ".join(f"rank {rank} differs in {', '.join(keys[:5])}" for rank, keys in list(found.items())[:5])
            raise RankError(
                f"The replicas have drifted apart by step {steps}: {named}. Either only some ranks "
                "change the parameters between steps, or their hardware or numbers of cores differ. For the "
                "latter, use ao.Sync(sharded=True), under which one rank computes each value for all."
            )
