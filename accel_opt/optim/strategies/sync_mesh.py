"""Synchronous steps whose gradients meet on the devices: a step, or a whole run of them, is one compiled call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.residency import DeviceState, to_device
from accel_opt.optim.strategies.engine import Parts
from accel_opt.optim.strategies.sync_engine import SyncEngine, accumulated, is_empty, require_weight
from accel_opt.optim.update import keep_if
from accel_opt.sync.transports.transport import chunks
from accel_opt.sync.transports.xla import mesh_of

if TYPE_CHECKING:
    from accel_opt.optim.strategies.synchronous import Sync

_OPERATION = "the gradient all-reduce"


class MeshEngine(SyncEngine):
    """Each collective of a step needs the result of the one before it.

    Ranks compile different functions when their batches differ, and XLA may order independent collectives
    differently in each, which would deadlock.

    A step's plan has this rank's weight in the earlier accumulated calls, its weight in this one, and whether
    an update is due.
    """

    def __init__(self, parts: Parts, options: "Sync", sharded: bool) -> None:
        world, length = parts.world, parts.objective.layout.size
        self._mesh = mesh_of(world)
        route = f"xla: {'gloo' if world.device.platform == 'cpu' else 'NCCL'} collectives within the compiled step"
        spans = chunks(length, world.size) if sharded else None
        super().__init__(parts, options, spans, route, rounds=bool(options.wire_dtype))
        zeros = np.zeros(length, self.dtype)
        self._residual = DeviceState(to_device(zeros) if options.wire_dtype else None)
        self._sum.put(to_device(zeros) if options.accumulate > 1 else None)
        self._computations = [parts.objective.computation, *parts.update.computations]
        holders = [parts.vector, self.rule_state, self._residual, self._sum]
        self._step, self._steps = (
            parts.program(name, trace, self._computations, writes=holders, jit=self._mesh.jit)
            for name, trace in [("sync_step", self._trace_step), ("sync_steps", self._trace_steps)]
        )

    def _held(self, chunk: np.ndarray) -> np.ndarray:
        return self._padded(chunk)

    def _trace_update(self, scope: Scope, held: Any, message: Any, note: Any) -> tuple[Scope, Any, Any, Any]:
        mesh, update, (theta, state, residual) = self._mesh, self.parts.update, held
        weight, rate = mesh.total(note)
        changes: Scope = {}
        if self._spans:
            g, errors = mesh.reduce_scatter(message / weight, residual)
            own, start = mesh.own_chunk(theta)
            g = update.decayed(own, g)
            report = jnp.sqrt(mesh.total(update.squares(g, start)))
            own, state, _ = update.apply(scope, own, state, g, rate, report[0])
            following = mesh.all_gather(own, len(theta))
            report = update.finish(report, following - theta)
        else:
            g, errors = mesh.all_reduce(message / weight, residual)
            following, state, changes, report = update(scope, theta, state, g, rate)
        residual = None if residual is None else keep_if(jnp.isfinite(report[0]), errors, residual)
        return changes, [following, state, residual], report, weight

    def _trace_step(self, scope: Scope, held: Any, arrays: Any, rates: Any, plan: Any, pick: Any) -> Any:
        (*held, earlier), (earlier_weight, weight, due) = held, plan
        side_effects: Scope = {}
        if is_empty(arrays):
            g, outputs = jnp.zeros_like(held[0]), self._outputs_of_nothing()
        else:
            g, outputs, side_effects = self.parts.objective.gradient(scope, held[0], arrays, pick)
        message = accumulated(earlier, earlier_weight, g, weight)

        def step() -> Any:
            return self._trace_update(scope, held, message, jnp.stack([earlier_weight + weight, rates[0]]))

        def wait() -> Any:
            update = self.parts.update
            unchanged = {cell.number: scope[cell.number] for c in update.computations for cell in c.writes}
            return unchanged, held, update.report_without_step(keep_if(weight > 0, g, jnp.zeros_like(g))), weight

        changes, held, report, total = step() if earlier is None else jax.lax.cond(due > 0, step, wait)
        changes |= self.parts.side_effects(scope, side_effects, report, weight > 0)
        return changes, [*held, None if earlier is None else message], [*outputs, report, total]

    def _trace_steps(self, scope: Scope, held: Any, arrays: Any, rates: Any, plans: Any, picks: Any) -> Any:
        def one(carry: Any, item: Any) -> Any:
            (before, held, applied), (plan, pick) = carry, item
            changes, held, results = self._trace_step(scope | before, held, arrays, rates[applied][None], plan, pick)
            return (before | changes, held, applied + (jnp.isfinite(results[-2][0]) & (plan[2] > 0))), results

        written = {cell.number: scope[cell.number] for c in self._computations for cell in c.writes}
        (changes, held, _), results = jax.lax.scan(one, (written, held, jnp.int32(0)), (plans, picks))
        return changes, held, results

    def _run(self, arrays: Sequence[Any], weights: Sequence[float], picks: Any, *, many: bool) -> list[np.ndarray]:
        self._replicas.check_if_due()
        rates, counts = self._rates(len(weights)), [self._count_call(float(weight)) for weight in weights]
        plans = np.array([(a, w, due) for (a, due), w in zip(counts, weights, strict=True)], self.dtype)
        with self._mesh.watching(_OPERATION):
            given = self._steps(arrays, rates, plans, picks) if many else self._step(arrays, rates, plans[0], picks)
            for array in given:  # On a GPU each transfer has a long wait, and so they should overlap.
                array.copy_to_host_async()
            *results, totals = map(np.array, given)
        # A step without any weight has divided by 0, and so has changed nothing.
        due, totals, norms = plans[:, 2] > 0, totals.ravel(), results[-1][..., 0].ravel()
        self._replicas.updates += int(due.sum())
        self.parts.progress.record(norms[due & (totals > 0)].tolist())
        require_weight(totals[due].min(initial=1))
        return results

    def step(self, arrays: Sequence[Any], weight: float, pick: Any = None) -> list[np.ndarray]:
        return self._run(arrays, [weight], pick, many=False)

    def steps(self, arrays: Sequence[Any], weights: np.ndarray, picks: np.ndarray) -> list[np.ndarray]:
        return self._run(arrays, weights.tolist(), picks, many=True)

    def _read_residual(self) -> np.ndarray:
        return self._residual.value

    def _write_residual(self, rows: np.ndarray) -> None:
        self._residual.put(to_device(self._own_row(rows)))
