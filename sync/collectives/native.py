"""Collectives between one node's CPU ranks that never leave compiled code, unless a rank is long in coming."""

import contextlib
import ctypes
import enum
import itertools
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from .. import timing
from ..allreduce import has_room_for
from ..job import World
from ..transports.transport import SMALL, chunks
from ..transports.window import allocate
from ..waiting import SAME_CALLS, SPIN, RankError
from .base import NAME, Collectives, Mean, per_weight
from .guard import Guard

#: Builds a C++ file with some options, and registers its handler of foreign calls.
Loader = Callable[[Path, str, str], ctypes.CDLL | None]

_TARGET = "accel_opt_collective"
_FLAG_BYTES = 128
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int)
# The enums of native.cpp.
_Operation = enum.IntEnum("_Operation", "SUM SUM_OF_CHUNK GATHER", start=0)
_Trouble = enum.IntEnum("_Trouble", "LATE OUT_OF_STEP", start=0)
_Verdict = enum.IntEnum("_Verdict", "FINE FAILED RAISE", start=0)

#: Each window's address, by its number. No number is used twice, since a compiled program may outlive its window.
_windows = np.zeros(1 << 20, np.uintp)
_numbers = itertools.count()


class _Window(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("rank", "ranks", "slot_bytes", "whole_bytes", "spin_nanoseconds")),
        *((name, ctypes.c_void_p) for name in ("flags", "slots", "whole")),
        ("python", _Callback),
        ("message", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("verdict", "busy_nanoseconds", "waiting_nanoseconds")),
    ]


def library(load: Loader) -> ctypes.CDLL | None:
    """None if it cannot be built. Without contraction the sums round as those in numpy do."""
    built = load(Path(__file__).with_suffix(".cpp"), "collective", "-ffp-contract=off")
    if built:
        ctypes.c_void_p.in_dll(built, "windows").value = _windows.ctypes.data
    return built


def _sizes(world: World, length: int, dtype: np.dtype) -> list[int]:
    """The bytes of the flags, of the slots, and of a whole vector."""
    return [world.size * _FLAG_BYTES, 2 * world.size * SMALL, length * dtype.itemsize]


def can_serve(world: World, length: int, dtype: np.dtype, load: Loader) -> bool:
    """Collective."""
    suited = world.device.platform == "cpu" and world.local_size == world.size
    suited = suited and has_room_for(sum(_sizes(world, length, dtype))) and library(load) is not None
    return all(world.gather(suited, name=NAME))


class NativeCollectives(Collectives):
    """Making one is collective. Every element is summed in the order of the ranks. Values are float32 or float64."""

    needs_watching = True

    def __init__(self, world: World, length: int, dtype: np.dtype) -> None:
        self._world, self._guard, self._number = world, Guard(), next(_numbers)
        self.size, self.spans = world.size, chunks(length, world.size)
        self.width = len(range(length)[self.spans[world.rank]])
        sizes = _sizes(world, length, dtype)
        _, data = allocate(world, sum(sizes), NAME)
        flags, slots, whole = np.split(data, np.cumsum(sizes[:-1]))
        self._meetings = flags.view(np.int64)[:: _FLAG_BYTES // 8]
        method = weakref.WeakMethod(self._help)  # A circle of references would keep the window from being freed.
        self._window = _Window(
            *(world.rank, world.size, SMALL, whole.nbytes, int(SPIN * 1e9)),
            *(part.ctypes.data for part in (flags, slots, whole)),
            _Callback(lambda trouble: method()(trouble)),  # type: ignore[misc]
        )
        _windows[self._number] = ctypes.addressof(self._window)
        self._withdraw = weakref.finalize(self, _windows.__setitem__, self._number, 0)
        world.barrier(name=NAME)

    def _help(self, trouble: int) -> None:
        try:
            fine = self._guard.attempt(self._wait if trouble == _Trouble.LATE else self._refuse)
            self._window.verdict = _Verdict.FINE if fine else _Verdict.FAILED
        except BaseException as error:  # XLA raises it in the caller.
            self._window.message = f"{type(error).__name__}: {error}".encode()

    def _wait(self) -> None:
        def met() -> bool:
            return self._meetings.min() >= self._meetings[self._world.rank]

        try:
            self._world._watch.until(met, NAME)
        except RankError:
            if not met():  # The watch does not count these collectives, and a rank may have left just after this one.
                raise

    def _refuse(self) -> None:
        raise RankError(f"rank {self._world.rank} is in another part of {NAME} than the others. {SAME_CALLS}")

    def _call(
        self, operation: _Operation, vector: jax.Array, other: jax.Array, fault: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if vector.dtype not in (np.float32, np.float64):
            raise TypeError(f"Ranks can sum float32 and float64, not {vector.dtype}.")
        whole = operation != _Operation.SUM_OF_CHUNK
        results = (
            jax.ShapeDtypeStruct((len(vector) if whole else self.width,), vector.dtype),
            jax.ShapeDtypeStruct((), np.int32),
        )
        call = jax.ffi.ffi_call(
            _TARGET, results, vmap_method="sequential", input_output_aliases={0: 0} if whole else {}
        )
        order = np.array([self._number, operation], np.int32)
        result, fault = call(vector, jnp.asarray(other, vector.dtype), jnp.asarray(fault, np.int32), order)
        return result, fault

    def rank(self) -> int:
        return self._world.rank

    def total(self, values: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        total, fault = self._call(_Operation.SUM, values.ravel(), jnp.ones(()), fault)
        return total.reshape(values.shape), fault

    def mean(
        self,
        vector: jax.Array,
        scale: jax.Array,
        note: jax.Array,
        residual: jax.Array | None,
        fault: jax.Array,
        *,
        scatter: bool,
    ) -> Mean:
        total, fault = self._call(_Operation.SUM_OF_CHUNK if scatter else _Operation.SUM, vector, scale, fault)
        note, fault = self.total(note, fault)
        return Mean(per_weight(total, note), note, residual, fault)

    def all_gather(self, chunk: jax.Array, old: jax.Array, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._call(_Operation.GATHER, old, chunk, fault)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        window = self._window
        window.busy_nanoseconds = window.waiting_nanoseconds = 0
        with self._guard.watching():
            yield
        timing.move(window.waiting_nanoseconds / 1e9, "waiting")
        timing.move((window.busy_nanoseconds - window.waiting_nanoseconds) / 1e9, "communication")

    def raise_failure(self) -> None:
        self._window.verdict = _Verdict.FINE
        self._guard.raise_failure()

    def close(self) -> None:
        self._withdraw()
