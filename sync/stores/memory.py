"""The central state in one buffer, and what each request does to it."""

import contextlib
from collections.abc import Generator
from typing import Any

import numpy as np

from ..transports.transport import aligned_zeros
from .store import MOST_LOCKS, Counts, Push, Reply, Schema, Store, Update

# The counters and the clocks come first, padded so that the rows start on a cache line.
_HEAD = 8 * (8 + MOST_LOCKS)
_PUSHES, _STEPS, _DROPPED, _TALLY = range(len(Counts._fields))


def _start_of_rows(schema: Schema) -> int:
    """The ledger lies before them."""
    return _HEAD + 64 * -(-schema.ledger.length // 8)


def size_in_bytes(schema: Schema) -> int:
    return _start_of_rows(schema) + schema.rows * schema.length * np.dtype(schema.dtype).itemsize


class MemoryStore(Store):
    """A store for one thread, such as a server's. A subclass adds locks, to share ``buffer`` between processes."""

    def __init__(self, schema: Schema, update: Update, buffer: Any = None) -> None:
        self._schema, self._update, self._spans = schema, update, schema.spans
        raw = aligned_zeros(size_in_bytes(schema), np.uint8) if buffer is None else np.frombuffer(buffer, np.uint8)
        head = raw[:_HEAD].view(np.int64)
        self._counters, self._clocks = head[: len(Counts._fields)], head[8 : 8 + len(self._spans)]
        self._ledger = raw[_HEAD : _HEAD + 8 * schema.ledger.length].view(np.float64)
        self._rows = raw[_start_of_rows(schema) :].view(schema.dtype).reshape(schema.rows, schema.length)

    def _counting(self) -> contextlib.AbstractContextManager[Any]:
        """Sole use of the counters."""
        return contextlib.nullcontext()

    def _pushing(self) -> contextlib.AbstractContextManager[Any]:
        """Marks a push as under way. It is entered while ``_counting``."""
        return contextlib.nullcontext()

    def _alone(self) -> contextlib.AbstractContextManager[Any]:
        """Sole use of the counters, with no push under way."""
        return contextlib.nullcontext()

    def _visits(self) -> Generator[int, None, None]:
        """Each chunk's number, once, with sole use of that chunk until the next is asked for."""
        yield from range(len(self._spans))

    def _counts(self) -> Counts:
        return Counts(*self._counters.tolist())

    def push(self, push: Push) -> Reply:
        bound = self._schema.max_staleness
        with contextlib.ExitStack() as stack:
            with self._counting():
                staleness = int(self._counters[_PUSHES]) - push.seen
                if admitted := bound is None or staleness <= bound:
                    stack.enter_context(self._pushing())
                    self._counters[_PUSHES] += 1
                    self._counters[_STEPS] += push.steps
                else:
                    self._counters[_DROPPED] += 1
                counts = self._counts()
            if admitted:
                return self._apply(push, counts)._replace(staleness=staleness, applied=True)
        return self.pull()._replace(staleness=staleness)

    def _apply(self, push: Push, counts: Counts) -> Reply:
        schema, clocks = self._schema, {}
        taken = np.empty((schema.reply_rows + push.with_change, schema.length), schema.dtype)
        with contextlib.closing(self._visits()) as visits:
            for number in visits:
                span, clock = self._spans[number], int(self._clocks[number])
                chunk = self._rows[:, span]
                if push.with_change:
                    taken[-1, span] = -chunk[0]
                piece = push._replace(rows=push.rows[:, span], start=span.start)
                for row, values in enumerate(self._update(chunk, piece, clock)):
                    taken[row, span] = values
                if push.with_change:
                    taken[-1, span] += chunk[0]
                self._clocks[number] = clocks[number] = clock + push.steps
        return self._reply(taken, counts, clocks)

    def _reply(self, rows: np.ndarray, counts: Counts, clocks: dict[int, int]) -> Reply:
        latest = max(clocks.values())
        return Reply(rows, counts, latest, behind=[(self._spans[n], t) for n, t in clocks.items() if t < latest])

    def pull(self) -> Reply:
        counts, count, clocks = self.tally(0), self._schema.reply_rows, {}
        taken = np.empty_like(self._rows[:count])
        with contextlib.closing(self._visits()) as visits:
            for number in visits:
                taken[:, self._spans[number]] = self._rows[:count, self._spans[number]]
                clocks[number] = int(self._clocks[number])
        return self._reply(taken, counts, clocks)

    def edit(self, parameters: np.ndarray) -> Reply:
        with self._alone():
            np.copyto(self._rows[0], parameters, where=~np.isnan(parameters))
        return self.pull()

    def tally(self, amount: int) -> Counts:
        with self._counting():
            self._counters[_TALLY] += amount
            return self._counts()

    def report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        ledger = self._schema.ledger
        with self._counting():
            self._ledger[...] = merged = ledger.merged(self._ledger, entry)
            self._counters[_TALLY] += amount
            if take:
                ledger.sections(self._ledger).recent[...] = 0
            return Reply(merged, self._counts())

    def read(self) -> Reply:
        with self._alone():
            return Reply(self._rows.copy(), self._counts(), int(self._clocks.max()))

    def write(self, rows: np.ndarray, steps: int, clock: int) -> None:
        with self._alone():
            self._rows[...], self._counters[_STEPS], self._clocks[...] = rows, steps, clock
