"""What a push does to one chunk of the central state: a rule's step, a period's merge, or an elastic pull."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _portions
from accel_opt.graph.residency import wide_types
from accel_opt.optim.async_options import AsyncOptions
from accel_opt.optim.groups import Groups
from accel_opt.optim.rule import Rule, RuleState
from accel_opt.optim.rules import Adam, ElementwiseRule
from accel_opt.optim.vector import Layout
from accel_opt.sync.stores import Push, Reply, Schema


class CentralRule:
    """The schema of a store, and its update function.

    The store's rows are the parameters and then the rule's vectors. The rule's one scalar, Adam's t, is each
    chunk's clock. Under elastic averaging the rule's state is each worker's own, and the store has none.
    """

    def __init__(self, options: AsyncOptions, rule: Rule, layout: Layout, groups: Groups) -> None:
        if not isinstance(rule, ElementwiseRule):
            raise ValueError(
                f"The async strategy cannot run the update_method {rule.name}: it applies a rule chunk by chunk, "
                "and this one needs whole tensors. Use an elementwise built-in rule, "
                "or the strategy 'single' or 'sync'."
            )
        if options.sync_period and not isinstance(rule, Adam):
            raise ValueError(f"sync_period merges Adam's moments, so it needs adam, adamw or radam, not {rule.name}.")
        self.rule, self._layout, self._groups, dtype = rule, layout, groups, layout.dtype
        self._alpha, self._dtype = options.elastic_alpha, dtype
        state = {} if options.elastic_period else rule.initial_state(np.zeros(1, dtype))
        self._slots, self._vectors = list(state), [slot for slot, value in state.items() if value.ndim]
        if options.elastic_period:
            trace, manner, n_pushed = self._trace_elastic, f"elastic averaging by {self._alpha}", 1
        elif options.sync_period:
            trace, manner, n_pushed = self._trace_merge, f"{rule} with a sync period", 3
        else:
            trace, manner, n_pushed = self._trace_step, str(rule), 1
        self.schema = Schema(
            length=layout.size,
            dtype=dtype.name,
            rows=1 + len(self._vectors),
            push_rows=n_pushed,
            reply_rows=n_pushed,
            n_chunks=options.n_update_chunks,
            max_staleness=options.max_staleness,
            ledger=options._ledger,
            meaning=f"shapes {[tuple(map(int, shape)) for shape in layout.shapes]}; {manner}{groups.description}"
            + (f"; {options.label}" if options.label else ""),
        )

        def update_chunk(*arguments: Any) -> Any:
            return trace(*arguments)

        self._compiled = jax.jit(update_chunk)
        # The store is in the host's memory, so a trip to a GPU and back would only hold the lock longer.
        self._device = None
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            self._device = jax.local_devices(backend="cpu")[0]

    def _trace_step(self, rows: Any, pushed: Any, rate: Any, steps: Any, clock: Any, start: Any) -> tuple[Any, Any]:
        rule, theta, g = self.rule, rows[0], pushed[0]
        state = rule.accumulate(self._state(rows, clock), g)
        treatment = self._groups.treatment(self._layout, rule.weight_decay, start, len(g))
        theta = rule.moved(theta, rule.direction(state, g), rate, treatment)
        return [theta, *(state[slot] for slot in self._vectors)], None

    def _trace_merge(self, rows: Any, pushed: Any, rate: Any, steps: Any, clock: Any, start: Any) -> tuple[Any, Any]:
        """θ ← θ + S;  m ← β₁ⁿm + (1 − β₁)G;  v ← β₂ⁿv + (1 − β₂)H."""
        assert isinstance(self.rule, Adam)
        betas = self.rule.beta1, self.rule.beta2
        moments = [
            jnp.power(beta, steps).astype(self._dtype) * moment + (1 - beta) * total
            for beta, moment, total in zip(betas, rows[1:], pushed[1:], strict=True)
        ]
        return [rows[0] + pushed[0], *moments], None

    def _trace_elastic(self, rows: Any, pushed: Any, rate: Any, steps: Any, clock: Any, start: Any) -> tuple[Any, Any]:
        """d = α(θ − θc);  θc ← θc + d;  θ ← θ − d."""
        pull = self._alpha * (pushed[0] - rows[0])
        return [rows[0] + pull], [pushed[0] - pull]

    def __call__(self, chunk: np.ndarray, push: Push, clock: int) -> Any:
        scalars = np.array(push.rate, self._dtype), *(np.array(n, np.int64) for n in (push.steps, clock, push.start))
        with wide_types(), jax.default_device(self._device):
            rows, taken = self._compiled(list(chunk), list(push.rows), *scalars)
        for row, values in zip(chunk, list(map(np.asarray, rows)), strict=True):
            row[...] = values
        return chunk[: self.schema.reply_rows] if taken is None else list(map(np.asarray, taken))

    def compile(self) -> None:
        """Compile for each length of chunk now, so that nobody waits for it behind a lock."""
        schema = self.schema
        for length in {span.stop - span.start for span in schema.spans}:
            chunk, pushed = (np.zeros((count, length), self._dtype) for count in (schema.rows, schema.push_rows))
            self(chunk, Push(pushed, seen=0), 0)

    def _state(self, rows: Any, clock: Any) -> RuleState:
        vectors = dict(zip(self._vectors, rows[1:], strict=True))
        return {slot: vectors.get(slot, clock) for slot in self._slots}

    def state_in(self, reply: Reply) -> RuleState:
        """The central part of the rule's state, from a reply that has every row."""
        state = self._state(reply.rows, np.array(reply.clock, np.int64))
        if isinstance(self.rule, Adam):
            # A worker has one t, so a chunk that is behind has its moments scaled to need that t's bias correction.
            for span, clock in reply.behind:
                for slot, beta in (("m", self.rule.beta1), ("v", self.rule.beta2)):
                    state[slot][span] *= (1 - beta**reply.clock) / (1 - beta**clock) if clock else 1
        return state

    def rows_of(self, theta: _portions.Rows, state: Mapping[str, _portions.Rows]) -> tuple[np.ndarray, int]:
        """The store's rows and its clock."""
        clock = next((int(np.asarray(state[slot])) for slot in self._slots if slot not in self._vectors), 0)
        rows = np.empty((self.schema.rows, self.schema.length), self._dtype)
        for row, values in zip(rows, [theta, *(state[slot] for slot in self._vectors)], strict=True):
            _portions.copy(values, row)
        return rows, clock
