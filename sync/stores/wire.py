"""The messages between a worker and a server: a fixed header, then one frame of raw values."""

import enum
import hashlib
import math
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
#: How a refusal begins that goes on with the server's layout.
OTHER_LAYOUT = "The worker has another layout, rule or config than the server, which has: "


class Kind(enum.IntEnum):
    HELLO = 1
    PUSH = 2
    PULL = 3
    EDIT = 4
    TALLY = 5
    READ = 6
    WRITE = 7
    GOODBYE = 8
    REPORT = 9


class Status(enum.IntEnum):
    DONE = 0
    APPLIED = 1
    REFUSED = 2


class MessageError(ValueError):
    """A message is not what this side can take."""


class Request(NamedTuple):
    """``number`` rises with each new request of a worker. ``amount`` is steps, or an addition to the tally.

    In a report, ``with_change`` asks to take the ledger's recent section.
    """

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


def explained(reason: str, schema: Schema) -> str:
    """The reason for a refusal. If that is the server's layout, only the items in which it and the worker's differ."""
    if not reason.startswith(OTHER_LAYOUT):
        return reason
    theirs, ours = reason.removeprefix(OTHER_LAYOUT).removesuffix(".").split("; "), schema.layout.split("; ")
    there, here = ("; ".join(x for x in a if x not in b) or "none of that" for a, b in [(theirs, ours), (ours, theirs)])
    return f"{OTHER_LAYOUT}{there}. This worker has: {here}."


def largest_frame(schema: Schema) -> int:
    """A frame beyond this cuts the connection before it is read. There is room for CURVE and for a refusal."""
    rows = max(schema.rows, schema.push_rows, schema.reply_rows + 1)
    return max(rows * schema.length * np.dtype(schema.dtype).itemsize, 8 * schema.ledger.length) + 2**16


def _dtype(kind: int, schema: Schema) -> np.dtype:
    return np.dtype(np.float64 if kind == Kind.REPORT else schema.dtype)


def encode(kind: int, rows: np.ndarray, schema: Schema) -> np.ndarray:
    return np.ascontiguousarray(rows, _dtype(kind, schema).newbyteorder("<"))


def decode(kind: int, frame: Any, count: int, schema: Schema) -> np.ndarray:
    """``count`` rows, or for a report the ledger's vector. It may be a view of ``frame``."""
    dtype, shape = _dtype(kind, schema), (schema.ledger.length,) if kind == Kind.REPORT else (count, schema.length)
    if len(frame) != (expected := math.prod(shape) * dtype.itemsize):
        raise MessageError(f"The message has {len(frame)} bytes of values, not {expected}.")
    return np.require(np.frombuffer(frame, dtype.newbyteorder("<")), dtype, "A").reshape(shape)
