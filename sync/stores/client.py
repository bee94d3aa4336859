"""A worker's side of the ZeroMQ server."""

import contextlib
import math
import secrets
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from ..waiting import LONGEST_GAP, Stopwatch, timeout_seconds
from . import access, wire
from .store import HURRIED, Counts, Push, Reply, Schema, Store, StoreError
from .wire import Kind, MessageError, Request, Response, Status

# Seconds until a request is sent again. The wait doubles each time, up to the second figure.
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 16.0
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# A server that restarts closes a connection within the handshake, just as one with other keys does. ZeroMQ connects
# again after 0.1 to 0.2 s, and only so many closes are taken for a refusal.
_MOST_CLOSES = 50
_NOTHING = np.empty(0)


class RemoteStore(Store):
    """Has one request under way at a time, and repeats it until it is answered or the time is up.

    Requests are numbered. The server carries out each number once, and a reply to an earlier one is ignored.

    Attributes:
        worker: A number that the server gives to nobody else.
    """

    def __init__(self, schema: Schema, address: str, *, keys: access.ClientKeys | None = None) -> None:
        self._schema, self._address, self._keys = schema, access.endpoint(address), keys
        self._fingerprint, self._timeout, self._number = wire.fingerprint(schema), timeout_seconds(), 0
        self._closes, keys = 0, keys or access.ClientKeys.of_owner()
        socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket = socket
        socket.linger, socket.sndhwm, socket.rcvhwm = 0, wire.QUEUE, wire.QUEUE
        socket.maxmsgsize, socket.ipv6 = wire.largest_frame(schema), "[" in self._address
        socket.routing_id = secrets.token_hex(16).encode()  # It outlasts a broken connection.
        socket.curve_secretkey, socket.curve_publickey = keys.secret, zmq.curve_public(keys.secret)
        socket.curve_serverkey = keys.server
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        try:
            self.worker = self._join()
        except BaseException:
            socket.close()
            raise

    def _join(self) -> int:
        # A server that turns a client away sends no message. Only the socket's events tell.
        with self._socket.get_monitor_socket(_HANDSHAKE_FAILED, f"inproc://{secrets.token_hex(16)}") as monitor:
            self._poller.register(monitor, zmq.POLLIN)
            try:
                self._socket.connect(self._address)
                return self._exchange(Kind.HELLO)[0].worker
            except zmq.ZMQError as error:
                raise StoreError(f"Cannot connect to {self._address}: {error}. Check the address.") from error
            finally:
                self._poller.unregister(monitor)
                self._socket.disable_monitor()

    def _handshake_failed(self, event: int) -> None:
        """Raise, unless another try may succeed."""
        doubt = ""
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._closes += 1
            if self._closes < _MOST_CLOSES:
                return
            doubt = f" It closed {self._closes} connections unanswered, as a tunnel with no server behind it would too."
        if self._keys is None:
            cause = (
                "It probably requires keys: without any, a server admits only its owner's processes that have its "
                "HOME. Give the server and this worker copies of one keys folder."
            )
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            cause = "It does not know this worker's key. Put the worker's client.key in the server's keys folder."
        else:
            cause = "Probably this worker's server.key is from another server, or the server runs without keys."
        raise StoreError(f"The server at {self._address} turned this worker away. {cause}{doubt}")

    def _exchange(self, kind: Kind, rows: np.ndarray = _NOTHING, **fields: Any) -> tuple[Response, Any]:
        self._number += 1
        frames: list[Any] = [
            Request(kind, self._number, self._fingerprint, **fields).pack(),
            wire.encode(kind, rows, self._schema),
        ]
        stopwatch, pause = Stopwatch(), _FIRST_RETRY
        while (now := stopwatch.read()) < self._timeout:
            with contextlib.suppress(zmq.Again):  # The queue is full of earlier tries.
                self._socket.send_multipart(frames, zmq.NOBLOCK)  # It copies, so the caller may reuse the rows.
            if answer := self._await(stopwatch, min(now + pause, self._timeout)):
                return answer
            pause = min(2 * pause, _LONGEST_RETRY)
        cause = "Check the address, and that it is running." if kind == Kind.HELLO else "It has probably died."
        if kind == Kind.HELLO and self._closes:
            cause += " It closed the connection during the handshake, so check the keys too."
        raise StoreError(
            f"The server at {self._address} did not answer within {self._timeout:g} s. {cause} "
            "If it is only slow, raise ACCEL_OPT_TIMEOUT."
        )

    def _await(self, stopwatch: Stopwatch, deadline: float) -> tuple[Response, Any] | None:
        while (left := deadline - stopwatch.read()) > 0:
            for socket, _ in self._poller.poll(math.ceil(1000 * min(left, LONGEST_GAP / 2))):
                if socket is not self._socket:
                    self._handshake_failed(recv_monitor_message(socket)["event"])
                    continue
                header, *frames = socket.recv_multipart(copy=False)
                if not frames:  # The server is trying the connection.
                    continue
                try:
                    response = Response.unpack(header.bytes)
                except MessageError as error:
                    raise self._unreadable(error) from error
                if response.status == Status.REFUSED and response.number in (0, self._number):
                    reason = frames[0].bytes.decode(errors="replace")
                    reason = wire.explained(reason, self._schema)
                    raise StoreError(f"The server at {self._address} refused a request. {reason}")
                if response.number == self._number:
                    return response, frames[0].buffer
        return None

    def _unreadable(self, error: MessageError) -> StoreError:
        return StoreError(f"The server at {self._address} sent a reply that this worker cannot read. {error}")

    def _ask(self, kind: Kind, count: int, rows: np.ndarray = _NOTHING, **fields: Any) -> Reply:
        """Make a request whose reply has ``count`` rows."""
        response, frame = self._exchange(kind, rows, **fields)
        applied = response.status == Status.APPLIED
        if applied and fields.get("with_change"):
            count += 1
        try:
            taken = wire.decode(kind, frame, count, self._schema)
        except MessageError as error:
            raise self._unreadable(error) from error
        counts = Counts(response.pushes, response.steps, response.dropped, response.tally)
        return Reply(taken, counts, response.clock, response.staleness, applied)

    def push(self, push: Push) -> Reply:
        fields = {"seen": push.seen, "amount": push.steps, "rate": push.rate, "with_change": push.with_change}
        return self._ask(Kind.PUSH, self._schema.reply_rows, push.rows, **fields)

    def pull(self) -> Reply:
        return self._ask(Kind.PULL, self._schema.reply_rows)

    def edit(self, parameters: np.ndarray) -> Reply:
        return self._ask(Kind.EDIT, self._schema.reply_rows, parameters)

    def tally(self, amount: int) -> Counts:
        return self._ask(Kind.TALLY, 0, amount=amount).counts

    def report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        return self._ask(Kind.REPORT, 0, entry, amount=amount, with_change=take)

    def read(self) -> Reply:
        return self._ask(Kind.READ, self._schema.rows)

    def write(self, rows: np.ndarray, steps: int, clock: int) -> None:
        self._ask(Kind.WRITE, 0, rows, amount=steps, clock=clock)

    def hurry(self) -> None:
        self._timeout = min(self._timeout, HURRIED)

    def close(self, *, orderly: bool = True) -> None:
        with self._socket:
            if orderly and not self._socket.closed:
                # The work is in. A server that has heard this may be gone before its answer is out.
                self.hurry()
                with contextlib.suppress(StoreError):
                    self._exchange(Kind.GOODBYE)
