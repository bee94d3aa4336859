"""The engines of asynchronous training. They differ in what a worker pushes, and how often."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.residency import Container, DeviceState, to_device, wide_types
from accel_opt.optim import state_dict
from accel_opt.optim.async_options import AsyncOptions
from accel_opt.optim.central_rule import CentralRule
from accel_opt.optim.rule import keep_if
from accel_opt.optim.rules import Adam
from accel_opt.optim.stages import picked
from accel_opt.optim.state import Fault
from accel_opt.optim.strategies.engine import Engine, Held, Parts, Traced, trace_copy
from accel_opt.optim.strategies.starting import start_from_rank_0
from accel_opt.optim.vector import DeviceVector
from accel_opt.sync.stores import Counts, Push, Reply, StoreError
from accel_opt.sync.stores.membership import Guest, Member
from accel_opt.sync.stores.shared_memory import SharedMemoryStore
from accel_opt.sync.timing import Activity

_Result = TypeVar("_Result")
_workers: "weakref.WeakKeyDictionary[Container, weakref.ref[Worker]]" = weakref.WeakKeyDictionary()


class Worker(Engine):
    """What they share: joining, taking the central parameters, the central state, and leaving."""

    def __init__(self, parts: Parts, options: AsyncOptions, central: CentralRule) -> None:
        super().__init__(parts, parts.stages())
        self._options, self._central = options, central
        #: Steps taken here that the store has not heard of.
        self._pending = 0
        self._closed = False
        self._final: Reply | None = None
        #: Whether a push was cut off, so that nobody knows if the store has it.
        self._in_doubt = False
        self._copy_params = parts.program("copy_params", trace_copy, writes=[parts.vector])
        containers = list(map(Container.of, parts.objective.parameters))
        if parts.world.size > 1 or options.connect:
            _require_one_centre(containers)
        self._membership: Guest | Member
        if options.connect is not None:
            self._membership = Guest(central.schema, options.connect, options.keys)
            first = self._membership.store.pull()
        else:
            start_from_rank_0(parts)
            central.compile()
            self._membership = Member(parts.world, options.store, central.schema, central)
            rows, clock = central.rows_of(*super().read())
            first = self._membership.restore(rows, 0, clock)
        self._store, self.worker = self._membership.store, self._membership.worker
        kind = "in shared memory" if isinstance(self._store, SharedMemoryStore) else "on a parameter server"
        self.description = f"asynchronous, to a central copy {kind}"
        self._compile()
        self._adopt(first)
        _workers.update(dict.fromkeys(containers, weakref.ref(self)))

    @property
    def _number(self) -> int:
        return self.worker

    def _compile(self) -> None:
        """Make the programs of a step."""

    def flush(self) -> None:
        """Push the pending steps."""

    def _count(self, norm: float) -> None:
        progress, finite = self.parts.progress, bool(np.isfinite(norm))
        progress.advance(int(finite), int(not finite), 0 if finite else progress.skipped_in_a_row + 1)
        if progress.patience and progress.skipped_in_a_row >= progress.patience:
            self.raise_fault(Fault.GRADIENT)

    def _note(self, counts: Counts) -> None:
        self.parts.progress.steps, self.tallied = counts.steps + self._pending, counts.tally

    def _adopt(self, reply: Reply) -> None:
        """Take the parameters in ``reply`` as this worker's own."""
        vector = self.parts.vector
        if isinstance(vector, DeviceVector):
            self._copy_params(reply.rows[0])
        else:
            vector.assign(reply.rows[0])
        self._seen, self._pending = reply.counts.pushes, 0
        self._left_as = reply.rows[0], vector.peek()
        self._note(reply.counts)

    def _push(self, rows: np.ndarray, **fields: Any) -> Reply:
        self._in_doubt = True
        reply = _communicate(self._store.push, Push(rows, self._seen, **fields))
        self.staleness = self.staleness._after(reply)
        self._adopt(reply)
        self._in_doubt = False
        return reply

    def _pass_on_edits(self) -> None:
        """Write to the centre whatever else has changed in the parameters, which the next reply would undo."""
        (values, buffer), current = self._left_as, self.parts.vector.peek()
        if current is buffer and isinstance(self.parts.vector, DeviceVector):  # Any write replaces a device buffer.
            return
        changed = np.asarray(current) != np.asarray(values)
        if changed.any():
            edits = np.where(changed, np.asarray(current), np.nan)
            self.flush()
            self._adopt(_communicate(self._store.edit, edits))

    def tally(self, amount: int) -> int:
        self._note(_communicate(self._store.tally, amount))
        return self.tallied

    def report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        reply = _communicate(self._store.report, amount, entry, take)
        self._note(reply.counts)
        return reply

    def _catch_up(self) -> None:
        """Bring the centre what only this worker has: its edits, and the steps of an unfinished period."""
        if not self._in_doubt:
            self._pass_on_edits()
            self.flush()

    def pack(self) -> state_dict.StateDict:
        if self._closed and not self._final:
            raise RuntimeError(
                "The optimizer was closed by an error, and its store did not answer then, so this worker has no copy "
                "of the central state. Take it from the server, or from rank 0."
            )
        if not (self._closed or self._options.elastic_period):  # An elastic exchange would change the run.
            self._catch_up()
        parts, reply = self.parts, self._final or _communicate(self._store.read)
        progress = copy.copy(parts.progress)
        progress.steps = reply.counts.steps
        state = self._central.state_in(reply) or super().read()[1]
        return state_dict.pack(parts.objective.layout, parts.update.rule, progress, reply.rows[0], state)

    def write(self, loaded: state_dict.Unpacked) -> None:
        if self.rule_state.value:
            self._write_rule_state(loaded)
        rows, clock = self._central.rows_of(loaded.params, loaded.vectors | loaded.others)
        self._adopt(_communicate(self._membership.restore, rows, self.parts.progress.steps, clock))
        self.parts.vector.pull()

    def close(self, *, orderly: bool) -> None:
        self._closed = True
        try:
            if orderly:
                self._pass_on_edits()
                self.flush()
                self._final = _communicate(self._membership.finish)
                self._adopt(self._final)
                self._pool_statistics()
        finally:
            orderly = self._final is not None
            try:
                if not orderly:
                    self._salvage()
            finally:
                self._membership.close(orderly=orderly)

    def _pool_statistics(self) -> None:
        """The ranks end with one model: its running statistics are their mean, each counting by its pushes."""
        world, statistics = self.parts.world, self.parts.objective.statistics
        if not statistics or world.size == 1 or self._options.connect:
            return
        pushes = np.array(world.gather(self.staleness.pushes, name="the running statistics"))
        for container in statistics if pushes.any() else ():
            values = world._stack(container.value, name="the running statistics")[pushes > 0]
            container.value = np.asarray(np.average(values, axis=0, weights=pushes[pushes > 0]), values.dtype)

    def _salvage(self) -> None:
        """Keep a copy of the central state, while an exception is on its way. No failure here may hide that one."""
        self._store.hurry()
        # The exception may have cut a step short, and taken its buffers.
        with contextlib.suppress(RuntimeError, ValueError):
            if self._pending and not self._in_doubt:
                self.flush()
        with contextlib.suppress(StoreError):
            self._final = _communicate(self._store.read)
            self._note(self._final.counts)


def _with_fault(norms: jax.Array, fault: jax.Array) -> jax.Array:
    return jnp.append(norms, fault.astype(norms.dtype))


def _communicate(call: Callable[..., _Result], *arguments: Any) -> _Result:
    with Activity("communication"):
        return call(*arguments)


def _require_one_centre(containers: Sequence[Container]) -> None:
    for container in containers:
        if container in _workers and (other := _workers[container]()) and not other._closed:
            raise ValueError(
                f"The parameter {container.name or '(unnamed)'} belongs to another async optimizer. Two central copies "
                "would overwrite each other's steps, so give one optimizer both losses."
            )


class GradientWorker(Worker):
    """Pushes each gradient, clipped here, and the store applies the rule."""

    def _compile(self) -> None:
        parts = self.parts
        self.rule_state.put({})  # It is all central, and need take no room on the device.
        computations = parts.objective.computations
        self._gradient = parts.staged("gradient", self._trace_gradient, computations, reads=[parts.vector])

    def _trace_gradient(self, scope: Scope, held: Held, pick: jax.Array | None, *arrays: jax.Array) -> Traced:
        update, one = self.parts.update, jnp.ones((), self.dtype)
        state = self.state_in(scope, (held[0], {}, self.unsent.value))
        state, grad, outputs = self.stages.gradient(state, picked(arrays, pick), one, None)
        g, norms = update.decayed(state.params, grad.vector), update.norms(grad.vector, state.params)
        scope = self.stages.variables.scope(state)
        followed, fault = self.parts.objective.follow(scope, state.params, norms.fault_after(state.fault))
        followed = keep_if(jnp.isfinite(norms.values[0]) & (fault == 0), followed, scope)
        state = self.stages.variables.updated(state._replace(fault=fault), followed)
        state = self.stages.with_side_effects(state, grad, norms.values[0])
        return self.to_keep(state)[0], [], [update.clipped(g, norms), *outputs, _with_fault(norms.values, state.fault)]

    def step(
        self, arrays: Sequence[Any], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        self._pass_on_edits()
        progress, statistics = self.parts.progress, self.parts.update.statistics
        g, *outputs, report = self._gradient.fetch(pick, *arrays, read=np.asarray)
        self.raise_fault(int(report[-1]))
        report, change = np.array(report[:-1]), None
        if np.isfinite(report[0]):
            if progress.scheduled:
                self.tally(0)  # Others have stepped since this worker last heard the count.
            rate = float(progress.rates(1, self.dtype)[0])
            self._count(report[0])
            reply = self._push(g[None], rate=rate, with_change=statistics)
            change = reply.rows[-1] if reply.applied else None
        else:
            self._adopt(_communicate(self._store.pull))
            self._count(report[0])
        if statistics:
            spans = self.parts.objective.layout.spans
            norms = [0 if change is None else np.linalg.norm(change[span]) for span in spans]
            report = np.append(report, np.array(norms, self.dtype))
        return [*map(np.array, outputs), report]


class _LocalWorker(Worker):
    """Steps by itself, and meets the store once in a period."""

    def _compile(self) -> None:
        parts = self.parts
        self._period = self._options.sync_period or self._options.elastic_period
        self._sums = DeviceState(self._no_sums())
        holders = [parts.vector, self.rule_state, self._sums]
        self._step = parts.staged("grad_and_update", self._trace_step, parts.objective.computations, writes=holders)

    def _no_sums(self) -> Any:
        return None

    def _trace_sums(self, sums: Any, theta: Any, following: Any, g: Any) -> Any:
        return None

    def _trace_step(self, scope: Scope, held: Any, rates: jax.Array, pick: jax.Array, *arrays: jax.Array) -> Traced:
        (theta, rule_state, sums), update = held, self.parts.update
        state = self.state_in(scope, (theta, rule_state, self.unsent.value))
        state, results, grad = self.stages.step(state, picked(arrays, pick), jnp.ones((), self.dtype), rates[0])
        fault = jnp.where(state.fault == Fault.GRADIENT, 0, state.fault)  # The host counts those.
        if sums is not None:
            g = update.clipped(update.decayed(theta, grad.vector), update.norms(grad.vector, theta))
            sums = keep_if(jnp.greater(state.steps.low, 0), self._trace_sums(sums, theta, state.params, g), sums)
        return (
            self.to_keep(state)[0],
            [state.params, state.rule, sums],
            [*results[:-1], _with_fault(results[-1], fault)],
        )

    def step(
        self, arrays: Sequence[Any], weight: float, pick: np.ndarray | None = None, *, by_rows: bool = False
    ) -> list[np.ndarray]:
        self._pass_on_edits()
        results = self._step.fetch(self.parts.progress.rates(1, self.dtype), pick, *arrays)
        self._stepped()
        self.raise_fault(int(results[-1][-1]))
        results[-1] = results[-1][:-1]
        self._pending += bool(np.isfinite(results[-1][0]))
        self._count(results[-1][0])
        if self._pending == self._period:
            self.flush()
        return results

    def _stepped(self) -> None:
        """The parameters have just changed by this worker's own step."""


class PeriodicWorker(_LocalWorker):
    """Keeps S ← S + Δθ, G ← β₁G + g and H ← β₂H + g², from which the store rebuilds Adam's steps."""

    def _no_sums(self) -> Any:
        return to_device(np.zeros((3, self.parts.objective.layout.size), self.dtype))

    def _trace_sums(self, sums: Any, theta: Any, following: Any, g: Any) -> Any:
        rule = self.parts.update.rule
        assert isinstance(rule, Adam)
        return jnp.stack([sums[0] + (following - theta), rule.beta1 * sums[1] + g, rule.beta2 * sums[2] + g * g])

    def _stepped(self) -> None:
        current = self.parts.vector.peek()
        # Another program may be given a device buffer to overwrite, so the values need a copy there too.
        with wide_types():
            self._left_as = current.copy(), current

    def flush(self) -> None:
        if self._pending:
            self._push(np.asarray(self._sums.value), steps=self._pending)

    def _adopt(self, reply: Reply) -> None:
        super()._adopt(reply)
        self.rule_state.put(jax.tree.map(to_device, self._central.state_in(reply)))
        self._sums.put(self._no_sums())


class ElasticWorker(_LocalWorker):
    """Keeps parameters and rule state of its own, tied to the centre by a spring (Zhang et al. 2015)."""

    def _pass_on_edits(self) -> None:
        """An edit lasts here, and reaches the centre as a step does."""

    def flush(self) -> None:
        if self._pending:
            self._push(np.asarray(self.parts.vector.peek())[None], steps=self._pending)
