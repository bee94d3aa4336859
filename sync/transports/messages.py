"""Sums by MPI messages: each member is sent its span of every vector, and sends back the sum."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..timing import Activity
from ..waiting import Watch
from .transport import SMALL, Transport, add_into, aligned_zeros, scale_into


def _bits(array: np.ndarray) -> np.ndarray:
    """MPI only moves the values, and knows no bfloat16."""
    return array.view(f"u{array.itemsize}")


class Messages(Transport):
    """Among the members of ``comm``, who own ``spans``. The sum goes to ``result``, which may be the vector itself.

    With a ``wire`` dtype, vectors and sums travel rounded to it. What rounding takes off is added to the next
    vector (error feedback, Seide et al. 2014), so the sums stay right in the long run.
    """

    def __init__(self, watch: Watch, comm: Any, spans: list[slice], result: np.ndarray, wire: Any, name: str) -> None:
        # On a communicator of its own, no other collective can be taken for these.
        self._comm, request = comm.Idup()
        watch.finish(request, name, self._comm)
        self._watch, self._name, self.spans, self._result = watch, name, spans, result
        self._own, length = spans[comm.rank], len(result)
        self._layout = [span.stop - span.start for span in spans], [span.start for span in spans]
        self._outbox = np.empty(length, result.dtype if wire is None else wire)
        self._inbox = np.empty((comm.size, self._own.stop - self._own.start), self._outbox.dtype)
        self._chunk = aligned_zeros(self._inbox.shape[1], result.dtype)
        is_small = wire is None and comm.size * result.nbytes <= SMALL
        self._all_vectors = np.empty((comm.size, length), result.dtype) if is_small else None
        #: Called in each sum of vectors, once all members have arrived.
        self.on_arrival: Callable[[], object] = lambda: None
        if wire is not None:
            self.residual, self._errors = np.zeros_like(result), np.zeros_like(result)

    def _wait(self, request: Any) -> None:
        self._watch.finish(request, self._name)

    def total(self, note: Sequence[float]) -> list[float]:
        mine, notes = np.array(note, np.float64), np.empty((self._comm.size, len(note)))
        self._wait(self._comm.Iallgather(mine, notes))
        return [sum(column) for column in notes.T.tolist()]

    def _arrive(self, note: Sequence[float]) -> list[float]:
        with Activity("waiting"):
            totals = self.total(note or [0.0])[: len(note)]
            self.on_arrival()
        return totals

    def _fill_outbox(self, vector: np.ndarray, scale: float, totals: Sequence[float]) -> np.ndarray:
        if self.residual is None:
            if scale == 1:
                return vector
            scale_into(self._outbox, vector, scale)
            return self._outbox
        # The residual is kept per unit of weight, or that of a heavy step would swamp a light one.
        wanted, weight = self._errors, totals[0] or 1.0
        scale_into(wanted, vector, scale)
        wanted += weight * self.residual
        self._outbox[:] = wanted
        wanted -= self._outbox
        wanted /= weight
        return self._outbox

    def reduce_scatter(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        totals = self._arrive(note)
        sent, (members, width) = self._fill_outbox(vector, scale, totals), self._inbox.shape
        rows = [width] * members, [member * width for member in range(members)]
        self._wait(self._comm.Ialltoallv([_bits(sent), self._layout], [_bits(self._inbox), rows]))
        add_into(self._chunk, self._inbox)
        return self._chunk, totals

    def all_reduce(self, vector: np.ndarray, scale: float, note: Sequence[float]) -> tuple[np.ndarray, list[float]]:
        if self._all_vectors is not None:
            request = self._comm.Iallgather(self._fill_outbox(vector, scale, ()), self._all_vectors)
            try:
                totals = self._arrive(note)
            except BaseException:
                self._watch.abandon(request)
                raise
            self._wait(request)
            add_into(self._result, self._all_vectors)
            return self._result, totals
        chunk, totals = self.reduce_scatter(vector, scale, note)
        if self.residual is None:
            return self.all_gather(chunk), totals
        rounded = chunk.astype(self._outbox.dtype)
        self._errors[self._own] += (chunk - rounded.astype(chunk.dtype)) / (totals[0] or 1.0)
        self._wait(self._comm.Iallgatherv(_bits(rounded), [_bits(self._outbox), self._layout]))
        self._result[:] = self._outbox
        return self._result, totals

    def all_gather(self, chunk: np.ndarray) -> np.ndarray:
        if chunk is not self._chunk:
            self._chunk[:] = chunk  # It may be a part of the result, which MPI does not allow.
        self._wait(self._comm.Iallgatherv(_bits(self._chunk), [_bits(self._result), self._layout]))
        return self._result

    def commit(self) -> None:
        if self.residual is not None:
            self.residual[:] = self._errors

    def close(self) -> None:
        self._comm.Free()
