"""What stepping together adds: checks between the ranks, and a state dict that is the same on all."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from accel_opt.graph.residency import Container, to_device
from accel_opt.optim import state_dict
from accel_opt.optim.rule import RuleState
from accel_opt.optim.stages import Stages
from accel_opt.optim.state import Unsent
from accel_opt.optim.strategies.engine import Parts
from accel_opt.optim.strategies.replicas import ReplicaCheck
from accel_opt.optim.strategies.starting import copy_from_rank_0
from accel_opt.optim.strategies.stepping import Step, StepEngine
from accel_opt.optim.vector import Joined


class SyncEngine(StepEngine):
    """``rounded_for`` has the ranks whose residuals this one keeps."""

    takes_empty = True

    def __init__(self, parts: Parts, stages: Stages, check_every: int | None, rounded_for: Sequence[int]) -> None:
        super().__init__(parts, stages)
        rule = parts.update.rule
        copy_from_rank_0(parts.world, [*map(Container.of, rule.variables), *rule.extras], "the rule's variables")
        if not rule.elementwise:  # Its state may hold a random key.
            held = sorted(self.rule_state.value.items())
            self.rule_state.put(
                {slot: to_device(parts.world.broadcast(x, name="the rule's state")) for slot, x in held}
            )
        self.compares_edits = stages.sharded and stages.ranks.size > 1 and check_every is not None
        self._replicas, self._rounded_for = ReplicaCheck(parts.world, parts.objective.layout, check_every), rounded_for

    def _fetch(self, program: Step, *arguments: object) -> list[np.ndarray]:
        self.check_replicas(self.parts.vector.peek, self.parts.progress.steps)
        with self.stages.ranks.watching():
            return program.fetch(*arguments)

    def check_replicas(self, vector: Callable[[], jax.Array | np.ndarray], steps: int) -> None:
        self._replicas.check_if_due(vector, steps)

    def _own_chunk(self, vector: Joined) -> Joined:
        if not self.stages.sharded:
            return vector
        ranks = self.stages.ranks
        parts = vector.parts_in(ranks.spans[self.parts.world.rank])
        return Joined([*parts, np.zeros(ranks.width - sum(map(len, parts)), self.dtype)], self.dtype)

    @property
    def _number(self) -> int:
        return self.worker

    def _stack(self, array: jax.Array | np.ndarray) -> np.ndarray:
        return self.parts.world._stack(array, name="state_dict()")

    def read(self) -> tuple[np.ndarray, RuleState]:
        theta, state = super().read()
        spans = self.stages.ranks.spans
        for slot, chunk in state.items():
            if self.stages.sharded and chunk.ndim:
                rows = self._stack(_padded(chunk, max(span.stop - span.start for span in spans)))
                state[slot] = whole = np.empty_like(theta)
                for span, row in zip(spans, rows, strict=True):
                    whole[span] = row[: span.stop - span.start]
        return theta, state

    def _workers(self) -> dict[int, state_dict.StateDict]:
        if not (own := self.worker_state.read()):
            return {}
        data = np.frombuffer(safetensors.numpy.save(own), np.uint8)  # Their shapes may differ between the ranks.
        lengths = self.of_all(len(data), "state_dict()")
        rows = zip(self._stack(_padded(data, max(lengths))), lengths, strict=True)
        return {rank: safetensors.numpy.load(row[:length].tobytes()) for rank, (row, length) in enumerate(rows)}

    def pack(self) -> state_dict.StateDict:
        accumulated, weight, calls, residual, _ = jax.tree.map(np.asarray, self.unsent.value)
        unsent = {} if residual is None else {"residual": self._stack(residual)}
        if calls:
            unsent["accumulated"] = self._stack(accumulated if weight else np.zeros_like(accumulated))
            unsent["weights"], unsent["calls"] = self._stack(np.array(weight, np.float64)), np.array(calls, np.int64)
        return state_dict.with_unsent(super().pack(), unsent)

    def write_unsent(self, unsent: state_dict.StateDict) -> None:
        empty = self.stages.nothing_unsent()
        restored: dict[str, Any] = {}
        if empty.residual is not None and "residual" in unsent:
            restored["residual"] = self._own_part(unsent["residual"], self._rounded_for)
        if "accumulated" in unsent:
            own = [self.parts.world.rank]
            restored["accumulated"] = self._own_part(unsent["accumulated"], own)
            restored["weight"], restored["calls"] = self._own_part(unsent["weights"], own), np.int32(unsent["calls"])
        self.unsent.put(jax.tree.map(to_device, tuple(empty._replace(**restored))))

    def finish_accumulation(self) -> None:
        """By a call without rows, as the last of its update."""
        unsent = Unsent(*self.unsent.value)
        if unsent.calls is None or not np.asarray(unsent.calls):
            return
        if self.have_data(np.asarray(unsent.weight)[None]).any():
            self.unsent.put(tuple(unsent._replace(calls=to_device(np.int32(self.stages.accumulate - 1)))))
            self.step([np.zeros(0, self.dtype)], 0)

    def _own_part(self, rows: np.ndarray, ranks: Sequence[int]) -> np.ndarray:
        """Only the sum over ranks matters, so rank 0 takes it all if the rows are from another number of them."""
        world = self.parts.world
        if len(rows) != world.size:
            ranks = range(0 if world.rank else len(rows))
        return rows[list(ranks)].sum(axis=0).astype(self.dtype)

    def agree(self, value: object, name: str) -> None:
        self.parts.world.require_same(value, name=name)

    def of_all(self, count: int, name: str) -> list[int]:
        return self.parts.world.gather(count, name=name)

    def have_data(self, weights: np.ndarray) -> np.ndarray:
        return np.any(self.parts.world.gather(weights > 0, name="the minibatches' weights"), axis=0)

    def tally(self, amount: int) -> int:
        return super().tally(sum(self.parts.world.gather(amount, name="tally")))

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self.stages.ranks.close()


def _padded(chunk: jax.Array | np.ndarray, width: int) -> np.ndarray:
    return np.pad(chunk, (0, width - len(chunk)))
