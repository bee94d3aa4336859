"""Synchronous steps whose gradients meet in host memory, between compiled functions."""

import abc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.residency import DeviceState, to_device
from accel_opt.graph.staging import Passage
from accel_opt.optim.strategies.engine import Parts, trace_copy
from accel_opt.optim.strategies.sync_engine import SyncEngine, accumulated, is_empty, require_weight
from accel_opt.optim.vector import DeviceVector
from accel_opt.sync.allreduce import AllReduce
from accel_opt.sync.transports.transport import aligned_zeros

if TYPE_CHECKING:
    from accel_opt.optim.strategies.synchronous import Sync

_ROUTES = {
    "shared_memory": "a shared-memory window",
    "hierarchical": "a shared-memory window on each node and MPI between them",
    "mpi": "MPI messages",
}


class HostEngine(SyncEngine):
    def __init__(self, parts: Parts, options: "Sync", sharded: bool) -> None:
        objective, layout = parts.objective, parts.objective.layout
        self._ranks = AllReduce(
            parts.world,
            layout.size,
            layout.dtype,
            "the gradient all-reduce",
            transport="auto" if options.transport == "host" else options.transport,
            wire=np.dtype(jnp.bfloat16) if options.wire_dtype else None,
            note_length=1 + len(layout.spans),
        )
        kind = self._ranks.kind
        route = f"{kind}: {'staged through the host to ' * (parts.world.device.platform != 'cpu')}{_ROUTES[kind]}"
        rounds = bool(options.wire_dtype) and kind != "shared_memory"
        super().__init__(parts, options, self._ranks.spans if sharded else None, route, rounds)
        # The gradient's buffer is donated back, so that a large one is not allocated anew for each step.
        self._sum.put(to_device(np.zeros(self._length, self.dtype)))
        # What the loss itself updates (batch statistics, say) waits until the step is known to be good.
        self._side_effects = [c for c in objective.computation.writes if c not in objective.computation.streams]
        self._gradient = parts.staged(
            "gradient", self._trace_gradient, [objective.computation], writes=[self._sum], reads=[parts.vector]
        )
        #: The total weight, the learning rate and, for a sharded update, the gradient's norm.
        self._numbers = aligned_zeros(3, self.dtype)
        self._pass_numbers, self._pass_total = Passage(), Passage()

    def _trace_gradient(self, scope: Scope, held: Any, weights: Any, pick: Any, *arrays: Any) -> tuple[Scope, Any, Any]:
        """Its outputs are the objective's, the side effects, and a report if it accumulates."""
        g, outputs, changes = self.parts.objective.gradient(scope, held[1], arrays, pick)
        outputs = [*outputs, *(changes[cell.number] for cell in self._side_effects)]
        if weights is not None:
            outputs.append(self.parts.update.report_without_step(g))
            g = accumulated(held[0], weights[0], g, weights[1])
        return {}, [g], outputs

    @abc.abstractmethod
    def _update(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> np.ndarray:
        """Sum ``scale`` times the vector over the ranks, step by the mean, and return the report."""

    def _received(self, total: np.ndarray, note: Sequence[float]) -> tuple[Any, Any]:
        """The sums, as arguments for a program."""
        require_weight(note[0])
        self._numbers[0], self._numbers[1] = note
        return self._pass_total(total), self._pass_numbers(self._numbers)

    def step(self, arrays: Sequence[Any], weight: float, pick: Any = None) -> list[np.ndarray]:
        self._replicas.check_if_due()
        rate, weight, accumulates = self._rate(), float(weight), self._options.accumulate > 1
        if is_empty(arrays):
            outputs, side_effects, weight = self._outputs_of_nothing(), [], 0.0
        else:
            weights = np.array([self._weight, weight], self.dtype) if accumulates else None
            outputs = self._gradient.fetch(weights, pick, *arrays)
            report, count = outputs[-1], len(self.parts.objective.outputs)
            outputs, side_effects = outputs[:count], outputs[count : count + len(self._side_effects)]
        earlier, due = self._count_call(weight)
        if due:
            # Without accumulation the transport applies the weight, as it has to copy the gradient anyway.
            scale = float(earlier + weight > 0) if accumulates else weight
            report = self._update(np.asarray(self._sum.value), scale, (earlier + weight, rate))
        elif not weight:
            report = np.zeros(1 + 2 * self.parts.update.statistics * len(self.parts.objective.layout.spans), self.dtype)
        if math.isfinite(norm := report.item(0)):
            if due:
                self._ranks.commit()
            if side_effects and weight:
                for cell, value in zip(self._side_effects, side_effects, strict=True):
                    cell.value = value
        if due:
            self._replicas.updates += 1
            self.parts.progress.record([norm])
        return [*outputs, report]

    def _read_residual(self) -> np.ndarray:
        residual = self._ranks.residual
        return np.zeros(self._length, self.dtype) if residual is None else residual

    def _write_residual(self, rows: np.ndarray) -> None:
        world = self.parts.world
        if len(rows) == world.size and self._ranks.kind == "hierarchical":  # A node's first rank rounds for it.
            own = rows[next(node for node in world._nodes if world.rank in node)].sum(axis=0)
        else:
            own = self._own_row(rows)
        if self._ranks.residual is not None:
            self._ranks.residual[:] = own

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self._ranks.close()


class ReplicatedEngine(HostEngine):
    """Gradient, all-reduce, and the same update on every rank."""

    def __init__(self, parts: Parts, options: "Sync") -> None:
        super().__init__(parts, options, sharded=False)
        holders = [parts.vector, self.rule_state]
        self._apply = parts.staged("update", self._trace_apply, parts.update.computations, writes=holders)

    def _trace_apply(self, scope: Scope, held: Any, total: Any, note: Any) -> tuple[Scope, Any, Any]:
        theta, state, changes, report = self.parts.update(scope, held[0], held[1], total / note[0], note[1])
        return changes, [theta, state], [report]

    def _update(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> np.ndarray:
        return self._apply.fetch(*self._received(*self._ranks.all_reduce(vector, scale, note)))[0]


class ShardedEngine(HostEngine):
    """Gradient, reduce-scatter, the norm from all chunks, the update of one's own, gather, and copy params."""

    def __init__(self, parts: Parts, options: "Sync") -> None:
        super().__init__(parts, options, sharded=True)
        self._own = self._ranks.spans[parts.world.rank]
        self._chunk = DeviceState(to_device(np.zeros(self._own.stop - self._own.start, self.dtype)))
        self._measure = parts.program("chunk_norm", self._trace_measure, reads=[parts.vector])
        holders = [self._chunk, self.rule_state]
        self._apply = parts.program("update_chunk", self._trace_apply, writes=holders, reads=[parts.vector])
        self._copy_params = parts.program("copy_params", trace_copy, writes=[parts.vector])
        self._pass_theta = Passage()

    def _trace_measure(self, scope: Scope, held: Any, total: Any, note: Any) -> tuple[Scope, Any, Any]:
        update = self.parts.update
        return {}, [], update.squares(update.decayed(held[0][self._own], total / note[0]), self._own.start)

    def _trace_apply(self, scope: Scope, held: Any, total: Any, note: Any) -> tuple[Scope, Any, Any]:
        update, state, theta = self.parts.update, held[1], held[2][self._own]
        following, state, _ = update.apply(scope, theta, state, update.decayed(theta, total / note[0]), *note[1:])
        return {}, [following, state], update.squares(following - theta, self._own.start)[1:]

    def _norms(self, squares: Any) -> np.ndarray:
        with np.errstate(over="ignore"):  # A norm that overflows the dtype skips the step, as on one rank.
            return np.sqrt(np.array(self._ranks.total(np.asarray(squares).tolist()), self.dtype))

    def _update(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> np.ndarray:
        sums, target = self._received(*self._ranks.reduce_scatter(vector, scale, note)), self.parts.vector
        report = self._norms(self._measure(*sums))
        self._numbers[2] = report[0]
        step_squares = self._apply(*sums)
        theta = self._ranks.all_gather(np.asarray(self._chunk.value))
        if isinstance(target, DeviceVector):
            self._copy_params(self._pass_theta(theta))
            jax.block_until_ready(target.value)  # The next collective overwrites theta.
        else:
            target.put(theta)
        return np.append(report, self._norms(step_squares)) if self.parts.update.statistics else report
