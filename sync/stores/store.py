"""What a store holds, and what a worker can ask of it."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from ..waiting import RankError
from .ledger import Ledger

# A visit has a fixed cost, however short the chunk, and finer locks than this spare nobody a wait.
MOST_LOCKS = 64
#: The seconds for which a worker that is failing still waits for its store.
HURRIED = 5.0


class StoreError(RankError):
    """The central store is out of reach, or has refused this worker."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """A store holds ``rows`` vectors of one length. The first is the parameters.

    Attributes:
        push_rows: How many vectors a push carries.
        reply_rows: How many vectors, from the first on, a worker takes as its own.
        meaning: Whatever else a worker and a server must agree on, as text.
        ledger: The form of the numbers that workers pool beside the rows.
    """

    length: int
    dtype: str
    rows: int = 1
    push_rows: int = 1
    reply_rows: int = 1
    n_chunks: int = 1
    max_staleness: int | None = None
    meaning: str = ""
    ledger: Ledger = Ledger()  # noqa: RUF009  (it is frozen)

    def __post_init__(self) -> None:
        if not 1 <= self.n_chunks <= self.length:
            raise ValueError(
                f"A vector of {self.length} values cannot be cut into {self.n_chunks} chunks. "
                f"Set n_update_chunks to between 1 and {self.length}."
            )

    @property
    def spans(self) -> list[slice]:
        """Near-equal contiguous chunks. Beyond ``MOST_LOCKS``, neighbours are locked and updated as one."""
        count = min(self.n_chunks, MOST_LOCKS)
        return list(itertools.starmap(slice, itertools.pairwise(self.length * n // count for n in range(count + 1))))

    @property
    def layout(self) -> str:
        """All that decides the size and the sense of a message. Chunks and the bound are the store's own affair."""
        rows = f"{self.rows}/{self.push_rows}/{self.reply_rows}"
        ledger = f"; {self.ledger}" if self.ledger.length else ""
        return f"{self.length} {self.dtype} values in {rows} rows; {self.meaning}{ledger}"


class Counts(NamedTuple):
    """The central counters: pushes applied, the steps in them, pushes dropped as stale, and the tally."""

    pushes: int = 0
    steps: int = 0
    dropped: int = 0
    tally: int = 0


class Push(NamedTuple):
    """``rows`` stands for so many ``steps``, taken from what the worker read when ``seen`` pushes were in.

    With ``with_change`` the reply has one more row: what this push alone did to the parameters.
    """

    rows: np.ndarray
    seen: int
    rate: float = 0.0
    steps: int = 1
    with_change: bool = False
    #: Where the rows begin in the vector, once the store has cut them into chunks.
    start: int = 0


class Reply(NamedTuple):
    """``rows`` is the caller's to keep. ``clock`` counts the steps applied to a chunk, and is Adam's t.

    If pushes overtook each other, ``clock`` is the latest, and ``behind`` has the other chunks with their clocks.
    """

    rows: np.ndarray
    counts: Counts
    clock: int = 0
    staleness: int = 0
    applied: bool = False
    behind: Sequence[tuple[slice, int]] = ()


#: ``update(chunk, push, clock)`` changes one chunk of the central rows in place, given the same chunk of a push,
#: and returns the rows that the worker takes for it.
Update: TypeAlias = Callable[[np.ndarray, Push, int], Sequence[np.ndarray] | np.ndarray]


@dataclasses.dataclass(frozen=True)
class Staleness:
    """How many other pushes were applied between a worker's read and its push.

    ``last``, ``mean`` and ``max`` are over the ``pushes`` that were applied. ``dropped`` exceeded the bound.
    """

    last: int = 0
    mean: float = 0.0
    max: int = 0
    pushes: int = 0
    dropped: int = 0

    def _after(self, reply: Reply) -> Self:
        if not reply.applied:
            return dataclasses.replace(self, dropped=self.dropped + 1)
        last, pushes = reply.staleness, self.pushes + 1
        return type(self)(last, self.mean + (last - self.mean) / pushes, max(self.max, last), pushes, self.dropped)


class Store(abc.ABC):
    """A worker's handle on the central state."""

    @abc.abstractmethod
    def push(self, push: Push) -> Reply:
        """Apply a push, exactly once. One that is too stale is dropped, and answered like ``pull``."""

    @abc.abstractmethod
    def pull(self) -> Reply:
        """The rows that workers take."""

    @abc.abstractmethod
    def edit(self, parameters: np.ndarray) -> Reply:
        """Overwrite the parameters, except where ``parameters`` is NaN, and ``pull``."""

    @abc.abstractmethod
    def tally(self, amount: int) -> Counts:
        """Add to the tally, exactly once."""

    @abc.abstractmethod
    def report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        """Add to the tally and the ledger at one moment, exactly once. The reply's ``rows`` is the ledger's vector.

        With ``take``, its recent section then starts again at 0.
        """

    @abc.abstractmethod
    def read(self) -> Reply:
        """Every row, with no push half applied."""

    @abc.abstractmethod
    def write(self, rows: np.ndarray, steps: int, clock: int) -> None:
        """Replace every row, the count of steps, and every chunk's clock."""

    def hurry(self) -> None:
        """From now on, give up a wait after ``HURRIED`` seconds."""

    def close(self, *, orderly: bool = True) -> None:
        """Let go of the store. Unless ``orderly``, wait for nothing."""
