"""What the engines of synchronous training share: counting accumulated calls, checks, and state."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from accel_opt.graph.residency import DeviceState, to_device
from accel_opt.optim import state_dict
from accel_opt.optim.objective import rows_of
from accel_opt.optim.rules import State
from accel_opt.optim.strategies.engine import Engine, Parts, copy_from_rank_0
from accel_opt.optim.strategies.replicas import ReplicaCheck
from accel_opt.optim.update import keep_if

if TYPE_CHECKING:
    from accel_opt.optim.strategies.synchronous import Sync


def accumulated(earlier: Any, earlier_weight: Any, g: Any, weight: Any) -> Any:
    """The weighted sum, while tracing. What has weight 0 is masked out, as it may be stale or NaN."""
    zeros = jnp.zeros_like(g)
    new = keep_if(weight > 0, weight * g, zeros)
    return new if earlier is None else keep_if(earlier_weight > 0, earlier, zeros) + new


def is_empty(arrays: Sequence[Any]) -> bool:
    return not rows_of(arrays)


def require_weight(total: float) -> None:
    if not total:
        raise ValueError("Every rank's batch is empty, or has weight 0: there is no gradient to step by.")


class SyncEngine(Engine):
    """Beside its gradient a rank sends its weight, and the learning rate (from all but rank 0, 0).

    The sums so yield the weighted mean, and one rate for all, whatever each rank's own schedule says.
    With ``spans``, a rank holds the rule's state for its own span alone, padded to the width of the first.
    """

    def __init__(self, parts: Parts, options: "Sync", spans: list[slice] | None, route: str, rounds: bool) -> None:
        self._options, self._spans, self._rounds = options, spans, rounds
        super().__init__(parts)
        cells = [cell for computation in parts.update.computations for cell in computation.reads]
        copy_from_rank_0(parts.world, cells, "the rule's variables")
        self._length = parts.objective.layout.size
        self._replicas = ReplicaCheck(parts, options.check_every)
        #: The calls that have been accumulated, this rank's weight in them, and its weighted sum of gradients.
        self._calls, self._weight = 0, 0.0
        self._sum = DeviceState(None)
        notes = [route, f"update sharded {parts.world.size} ways" if spans else "update replicated"]
        if options.wire_dtype:
            notes.append("bfloat16 on the wire" if rounds else "no wire to round")
        if options.accumulate > 1:
            notes.append(f"{options.accumulate} gradients per update")
        self.description = ", ".join(notes)

    def _to_hold(self, state: State) -> State:
        if not self._spans:
            return super()._to_hold(state)
        own = self._spans[self.parts.world.rank]
        return super()._to_hold(
            {slot: self._held(value[own]) if value.ndim else value for slot, value in state.items()}
        )

    def _held(self, chunk: np.ndarray) -> np.ndarray:
        """A chunk of the rule's state as the update takes it."""
        return chunk

    def _padded(self, chunk: np.ndarray) -> np.ndarray:
        assert self._spans
        return np.pad(chunk, (0, max(span.stop - span.start for span in self._spans) - len(chunk)))

    def _count_call(self, weight: float) -> tuple[float, bool]:
        """This rank's weight in the earlier calls since the last update, and whether this call makes the next."""
        earlier, due = self._weight, self._calls + 1 >= self._options.accumulate
        self._calls, self._weight = (0, 0.0) if due else (self._calls + 1, earlier + weight)
        return earlier, due

    def _rate(self) -> float:
        return 0.0 if self.parts.world.rank else self.parts.progress.rate()

    def _rates(self, count: int) -> np.ndarray:
        return np.zeros(count, self.dtype) if self.parts.world.rank else self.parts.progress.rates(count, self.dtype)

    def _outputs_of_nothing(self) -> list[np.ndarray]:
        objective = self.parts.objective
        return [np.zeros((0,) * output.ndim, objective.precision(output.dtype)) for output in objective.outputs]

    @abc.abstractmethod
    def _read_residual(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _write_residual(self, rows: np.ndarray) -> None:
        """Take this rank's part of the residuals that any number of ranks had."""

    def _own_row(self, rows: np.ndarray) -> np.ndarray:
        """Only the sum over ranks matters, so rank 0 takes it all if the rows are from another number of them."""
        world = self.parts.world
        return rows[world.rank] if len(rows) == world.size else rows.sum(axis=0) * (world.rank == 0)

    def _stack(self, array: Any) -> np.ndarray:
        return self.parts.world._stack(array, name="state_dict()")

    def read(self) -> tuple[np.ndarray, State]:
        theta, state = super().read()
        for slot, chunk in state.items() if self._spans else ():
            if chunk.ndim:
                state[slot] = whole = np.empty_like(theta)
                for span, row in zip(self._spans or (), self._stack(self._padded(chunk)), strict=True):
                    whole[span] = row[: span.stop - span.start]
        return theta, state

    def pack(self) -> state_dict.StateDict:
        unsent = {"residual": self._stack(self._read_residual())} if self._rounds else {}
        if self._calls:
            own = self._sum.value if self._weight else np.zeros(self._length, self.dtype)
            unsent |= {
                "accumulated": self._stack(own),
                "weights": self._stack(self._weight),
                "calls": np.array(self._calls),
            }
        return state_dict.with_unsent(super().pack(), unsent)

    def write_unsent(self, unsent: state_dict.StateDict) -> None:
        if self._rounds:
            self._write_residual(unsent.get("residual", np.zeros((1, self._length))).astype(self.dtype))
        self._calls, self._weight = 0, 0.0
        if self._options.accumulate == 1:
            super().write_unsent(unsent)
        elif "accumulated" in unsent:
            self._calls, self._weight = int(unsent["calls"]), float(self._own_row(unsent["weights"]))
            self._sum.put(to_device(self._own_row(unsent["accumulated"]).astype(self.dtype)))

    def agree(self, value: Any, name: str) -> None:
        self.parts.world.require_same(value, name=name)

    def have_data(self, weights: np.ndarray) -> np.ndarray:
        return np.any(self.parts.world.gather(weights > 0, name="the minibatches' weights"), axis=0)

    def tally(self, amount: int) -> int:
        return super().tally(sum(self.parts.world.gather(amount, name="tally")))
