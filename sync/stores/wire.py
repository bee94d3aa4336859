"""The messages between a worker and a server: a fixed header, then one frame of raw values."""

import enum
import hashlib
import struct
from typing import Any, NamedTuple, Self

import numpy as np

from .store import Schema

MAGIC, VERSION = b"AOPS", 1
# Every version starts with these two, so that any two releases can tell that they differ.
_PREFIX = struct.Struct("<4sH")
_REQUEST, _RESPONSE = struct.Struct("<HQQqqqd?"), struct.Struct("<HQqqqqqqq")
#: How many messages may wait in a queue to or from one peer.
QUEUE = 4


class Kind(enum.IntEnum):
    HELLO = 1
    PUSH = 2
    PULL = 3
    EDIT = 4
    TALLY = 5
    READ = 6
    WRITE = 7
    GOODBYE = 8


class Status(enum.IntEnum):
    DONE = 0
    APPLIED = 1
    REFUSED = 2


class MessageError(ValueError):
    """A message is not what this side can take."""


class Request(NamedTuple):
    """``number`` rises with each new request of a worker. ``amount`` is steps, or an addition to the tally."""

    kind: int
    number: int
    fingerprint: int
    seen: int = 0
    amount: int = 0
    clock: int = 0
    rate: float = 0.0
    with_change: bool = False

    def pack(self) -> bytes:
        return _PREFIX.pack(MAGIC, VERSION) + _REQUEST.pack(*self)

    @classmethod
    def unpack(cls, header: bytes) -> Self:
        return cls(*_fields(_REQUEST, header))


class Response(NamedTuple):
    """``number`` is that of the request, or 0 if it could not be read. A refusal's frame is its reason, in UTF-8."""

    status: int
    number: int
    worker: int = 0
    clock: int = 0
    staleness: int = 0
    pushes: int = 0
    steps: int = 0
    dropped: int = 0
    tally: int = 0

    def pack(self) -> bytes:
        return _PREFIX.pack(MAGIC, VERSION) + _RESPONSE.pack(*self)

    @classmethod
    def unpack(cls, header: bytes) -> Self:
        response = cls(*_fields(_RESPONSE, header))
        if response.status not in list(Status) or min(response) < 0:
            raise MessageError("A field of the header is out of range.")
        return response


def _fields(form: struct.Struct, header: bytes) -> tuple[Any, ...]:
    if len(header) < _PREFIX.size or not header.startswith(MAGIC):
        raise MessageError("The message is not in accel-opt's wire format.")
    if (version := _PREFIX.unpack_from(header)[1]) != VERSION:
        raise MessageError(
            f"The message has wire version {version}, not {VERSION}. Install one release of accel-opt on both sides."
        )
    if len(header) != _PREFIX.size + form.size:
        raise MessageError(f"The header has {len(header)} bytes, not {_PREFIX.size + form.size}.")
    return form.unpack_from(header, _PREFIX.size)


def fingerprint(schema: Schema) -> int:
    return int.from_bytes(hashlib.sha256(schema.layout.encode()).digest()[:8], "little")


def largest_frame(schema: Schema) -> int:
    """A frame beyond this cuts the connection before it is read. There is room for CURVE and for a refusal."""
    rows = max(schema.rows, schema.push_rows, schema.reply_rows + 1)
    return rows * schema.length * np.dtype(schema.dtype).itemsize + 2**16


def encode(rows: np.ndarray, schema: Schema) -> np.ndarray:
    return np.ascontiguousarray(rows, np.dtype(schema.dtype).newbyteorder("<"))


def decode(frame: Any, count: int, schema: Schema) -> np.ndarray:
    """``count`` rows, which may be a view of ``frame``."""
    dtype = np.dtype(schema.dtype).newbyteorder("<")
    if len(frame) != (expected := count * schema.length * dtype.itemsize):
        raise MessageError(f"The message has {len(frame)} bytes of values, not {expected}.")
    return np.require(np.frombuffer(frame, dtype), schema.dtype, "A").reshape(count, schema.length)
