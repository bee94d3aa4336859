"""Finds out whether the ranks still hold the same parameters, and if not, which rank and which of them."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.optim.strategies.engine import Parts
from accel_opt.sync import RankError


def dissent(checksums: Sequence[Sequence[int]], keys: Sequence[str]) -> dict[int, list[str]]:
    """For each rank that has any, the parameters in which it differs from most. Ties go to the lower rank."""
    usual = [collections.Counter(column).most_common(1)[0][0] for column in zip(*checksums, strict=True)]
    differing = ([key for key, a, b in zip(keys, own, usual, strict=True) if a != b] for own in checksums)
    return {rank: found for rank, found in enumerate(differing) if found}


class ReplicaCheck:
    """One checksum per parameter is computed on the device, and only those travel."""

    def __init__(self, parts: Parts, period: int | None) -> None:
        self._parts, self._period = parts, period if parts.world.size > 1 else None
        #: Since the last check.
        self.updates = 0
        self._checksums = parts.program("checksums", self._trace_checksums, reads=[parts.vector])

    def _trace_checksums(self, scope: Scope, held: Any) -> tuple[Scope, Any, Any]:
        """Odd multipliers are invertible modulo a power of 2, so a change to any one value always shows."""
        kind = np.dtype(f"u{held[0].dtype.itemsize}")
        terms = jax.lax.bitcast_convert_type(held[0], kind) * (2 * jnp.arange(len(held[0]), dtype=kind) + 1)
        terms ^= terms >> (4 * kind.itemsize)  # Or two flipped signs would cancel.
        terms *= kind.type(0x9E3779B1)
        return {}, [], jnp.stack([jnp.sum(terms[span], dtype=kind) for span in self._parts.objective.layout.spans])

    def check_if_due(self) -> None:
        if self._period is None or self.updates < self._period:
            return
        self.updates, parts = 0, self._parts
        everyone = parts.world.gather(np.asarray(self._checksums()), name="the comparison of replicas")
        if found := dissent(everyone, parts.objective.layout.keys):
            named = "; ".join(f"rank {rank} differs in {', '.join(keys[:5])}" for rank, keys in list(found.items())[:5])
            raise RankError(
                f"The replicas have drifted apart by step {parts.progress.steps}: {named}. Either only some ranks "
                "change the parameters between steps, or their hardware or numbers of cores differ. For the "
                "latter, use ao.Sync(sharded=True), under which one rank computes each value for all."
            )
