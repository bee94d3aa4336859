"""Where the value of a shared variable lives, and how it stays true on both sides.

A value is in one of three places:

* on the host, in the library's storage list, from where every call reads it;
* on the device, after a compiled function updated it. ``get_value`` brings it back;
* in a ``Block``, the flat device vector of an optimizer.
"""

import contextlib
import copy
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from accel_opt import _portions
from accel_opt.graph import locks
from accel_opt.graph.library import Variable, enable_x64, module

_LibraryContainer: Any = module("link.basic").Container
_serial_numbers = itertools.count()
_handing_out_locks = threading.Lock()


def wide_types() -> Any:
    """A scope in which JAX keeps 64-bit values whole. The user's own setting is left alone."""
    return enable_x64(True)


def to_device(value: Any) -> Any:
    """A device array that shares no memory with ``value``. On CPU, ``device_put`` alone may alias it."""
    with wide_types():
        return jax.device_put(np.array(value))


@functools.partial(jax.jit, donate_argnums=0)
def _with_portion(vector: jax.Array, values: np.ndarray, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice(vector, values, [start])


def refilled(vector: jax.Array, values: _portions.Rows) -> jax.Array:
    """A device vector with these values. It uses ``vector`` up, to need no room for a second."""
    spans = _portions.of(values)
    if len(spans) < 2 or vector.is_deleted():
        return to_device(values[:])
    with wide_types():
        for span in spans:
            vector = _with_portion(vector, values[span], span.start).block_until_ready()
    return vector


class DeviceState:
    """Holds device arrays between calls. A program that updates them is given them to overwrite."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def peek(self) -> Any:
        return self.value

    def take(self) -> Any:
        return self.value

    def put(self, value: Any) -> None:
        self.value = value


class Container(_LibraryContainer):
    """Takes the place of a shared variable's container, to follow its value onto the device."""

    #: Counts the changes to which containers are in blocks, so that programs know to plan anew.
    epoch = 0

    number: int
    array: Any = None
    block: "Block | None" = None
    span = slice(0)
    shape: tuple[int, ...] = ()
    lock: locks.Lock | None = None
    #: Whether its array has been handed out, and so may have been changed in place.
    exposed = False

    @classmethod
    def of(cls, variable: Variable) -> "Container":
        container = variable.container
        if not isinstance(container, cls):
            container.__class__ = cls
            container.number = next(_serial_numbers)
        return container

    @property
    def storage(self) -> list[Any]:
        """The library's view: a list holding the value, current at this moment."""
        storage = self.__dict__["storage"]
        with self._turn():
            self.exposed = True
            if self.block is not None:
                self.block.lend(self)
            elif self.array is not None:
                # The caller may edit it in place, so from here on the host's copy is the true one.
                storage[0], self.array = np.array(self.array), None
            elif self._is_another_threads(storage[0]):
                storage[0] = np.array(storage[0])
        return storage

    def _is_another_threads(self, value: object) -> bool:
        """Whether it is a view of a vector that another thread's next step would overwrite, while this one reads."""
        is_view = isinstance(value, np.ndarray) and value.base is not None
        return is_view and self.lock is not None and bool(self.lock.writers - {threading.get_ident()})

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        return self.lock.held if self.lock else contextlib.nullcontext()

    def _get(self) -> Any:
        with self._turn():
            return self.storage[0]

    def _set(self, value: Any) -> None:
        if self.block is not None and np.shape(value) != self.shape:
            raise ValueError(f"The parameter {self.name} has shape {self.shape}, not {np.shape(value)}.")
        with self._turn():
            _LibraryContainer.__set__(self, value)
            if self.block is not None:
                self.block.write(self)

    data = value = property(_get, _set)

    def peek(self) -> Any:
        return self.__dict__["storage"][0] if self.array is None else self.array

    def settle(self) -> Any:
        """Like ``peek``, but leave the value on the device for the next call."""
        if self.array is None and not self._read_by_library():
            self.array = to_device(self.peek())
        return self.peek()

    def take(self) -> Any:
        return to_device(self.peek()) if self.array is None else self.array

    def put(self, value: Any) -> None:
        if self._read_by_library():
            self.__dict__["storage"][0], self.array = np.array(value), None
        else:
            self.array = value

    def _read_by_library(self) -> bool:
        """Whether a function compiled by the library holds the storage list.

        Such a function reads and writes the list directly, so the value has to stay in it. The library
        keeps no record of these functions; the list's reference count is the only trace.
        """
        return sys.getrefcount(self.__dict__["storage"]) > _SOLE_OWNER

    def is_on_loan(self, owners: int = 0) -> bool:
        """Whether anyone still holds the host's array, but for so many ``owners``."""
        return self._read_by_library() or sys.getrefcount(self.__dict__["storage"][0]) > _SOLE_OWNER + owners

    def _plain(self) -> Any:
        options = {name: getattr(self, name) for name in ("readonly", "strict", "allow_downcast", "name")}
        return _LibraryContainer(self.type, [self.value], **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (_LibraryContainer,), self._plain().__dict__


def locks_of(containers: Collection[Container]) -> set[locks.Lock]:
    """Those that have none yet get one between them, for good."""
    new = locks.Lock()
    with _handing_out_locks:
        for container in containers:
            container.lock = container.lock or new
    return {container.lock for container in containers if container.lock}


def _count_sole_owner() -> int:
    attributes: dict[str, list[Any]] = {"storage": []}
    return sys.getrefcount(attributes["storage"])


_SOLE_OWNER = _count_sole_owner()


class Block(DeviceState):
    """One flat device vector that holds several shared variables, end to end, for one owner."""

    def __init__(self, variables: Sequence[Variable], owner: object) -> None:
        self.containers = [Container.of(variable) for variable in variables]
        self._owner = weakref.ref(owner)
        for container in self.containers:
            require_unowned(container)
        values = [container.value for container in self.containers]
        super().__init__(to_device(np.concatenate([value.ravel() for value in values])))
        start = 0
        for container, value in zip(self.containers, values, strict=True):
            container.block, container.span, container.shape = self, slice(start, start + value.size), value.shape
            start += value.size
        #: For each host copy that someone may yet change, the values that it was given.
        self._lent = {container: np.array(value) for container, value in zip(self.containers, values, strict=True)}
        #: New values that go to the device together, when it next needs them.
        self._waiting: dict[Container, np.ndarray] = {}
        Container.epoch += 1

    def _part(self, container: Container) -> np.ndarray:
        if container in self._waiting:
            return self._waiting[container]
        return np.asarray(self.value)[container.span].reshape(container.shape)

    def lend(self, container: Container) -> None:
        """Bring the host's copy up to date."""
        self._take_edit(container)
        part = self._part(container)
        if container not in self._lent or not _same(self._lent[container], part):
            container.__dict__["storage"][0], self._lent[container] = part.copy(), part.copy()

    def write(self, container: Container) -> None:
        """Take the host's copy."""
        self._lent[container] = self._waiting[container] = np.array(container.__dict__["storage"][0])

    def assign(self, vector: _portions.Rows) -> None:
        """Replace all values."""
        self._lent, self._waiting = {}, {}
        self.put(refilled(self.value, vector))
        for container in self.containers:
            if container._read_by_library():
                self.lend(container)

    def _take_edit(self, container: Container) -> None:
        """An edit in place, or an update by one of the library's functions."""
        if container not in self._lent or _same(self._lent[container], container.__dict__["storage"][0]):
            return
        if not _same(self._lent.pop(container), self._part(container)):
            raise RuntimeError(
                f"The parameter {container.name or '(unnamed)'} was changed on the host, from values older than the "
                "device's. The device's stay. Call opt.pull() before such a change, or use shared_variables='host'."
            )
        self.write(container)

    def peek(self) -> jax.Array:
        for container in list(self._lent):
            self._take_edit(container)
            if not container.is_on_loan():
                del self._lent[container]
        if self._waiting:
            vector = np.array(self.value)
            for container, value in self._waiting.items():
                vector[container.span] = value.ravel()
            self.value, self._waiting = to_device(vector), {}
        return self.value

    def take(self) -> jax.Array:
        """A step ends the loan of an array, as an update does in the library."""
        if self._lent or self._waiting:
            self.peek()
            self._lent = {container: given for container, given in self._lent.items() if container._read_by_library()}
        return self.value

    def pull(self) -> None:
        """Write the values to the library's storage, where its own functions read them."""
        for container in self.containers:
            container.storage  # noqa: B018

    def release(self) -> None:
        """Hand the values back to the host for good."""
        self.pull()
        for container in self.containers:
            container.block = None
        self.containers = []
        Container.epoch += 1


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)


def require_unowned(container: Container) -> None:
    """Refuse a variable that a live optimizer keeps on the device; free one whose optimizer is gone."""
    if container.block is None:
        return
    if container.block._owner() is not None:
        raise ValueError(
            f"The parameter {container.name or '(unnamed)'} belongs to another optimizer, which has "
            "shared_variables='device'. Close that one first, or give both shared_variables='host'."
        )
    container.block.release()
