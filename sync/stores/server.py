"""A ZeroMQ server that owns the central state, and takes one request at a time."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import zmq
from zmq.utils import z85

from ..privacy import private_files
from ..waiting import timeout_seconds
from . import access, wire
from .memory import MemoryStore
from .roster import Roster, Worker
from .store import Push, Reply, Schema, Staleness, Update
from .wire import Kind, MessageError, Request, Response, Status

logger = logging.getLogger("accel_opt")

# In seconds: how often the server looks up from its requests, and how long a worker has to reconnect.
_TICK, _RECONNECT = 0.05, 1.0
# A misbehaving peer must not fill the log.
_MOST_WARNINGS = 10


@dataclasses.dataclass(frozen=True)
class ServerSummary:
    """A run so far. Each worker that has ``joined`` is ``live``, has ``finished`` with a goodbye, or is ``lost``.

    ``steps`` counts the updates in the ``pushes`` applied; ``refused``, bad messages and unknown keys.
    """

    joined: int
    live: int
    finished: int
    lost: int
    pushes: int
    steps: int
    tally: int
    refused: int
    staleness: Staleness


class Server:
    """Listens from the moment that it is made, and answers while ``serve`` runs.

    Without ``keys`` it admits its owner's processes. A worker is lost once its connection has closed, or after
    ``silence`` seconds without a request.
    """

    def __init__(
        self,
        schema: Schema,
        update: Update,
        address: str = "tcp://127.0.0.1:*",
        *,
        keys: access.ServerKeys | None = None,
        silence: float | None = None,
    ) -> None:
        address = access.endpoint(address, to_bind=True)
        if keys is None and not access.is_local(address):
            raise ValueError(
                f"Other machines can reach {address}, so the server needs keys. Make a folder of them with "
                "accel_opt.create_keys, or listen on 127.0.0.1."
            )
        self.store = MemoryStore(schema, update)
        self._schema, self._fingerprint = schema, wire.fingerprint(schema)
        self._keys = keys or access.ServerKeys.of_owner()
        self._silence = timeout_seconds() if silence is None else silence
        self._roster, self._staleness, self._refused = Roster(), Staleness(), 0
        # A context has one gatekeeper, so each server needs its own.
        self._context = zmq.Context()
        try:
            with private_files() if keys is None else contextlib.nullcontext():  # An IPC socket is a file.
                self.address = self._listen(address)
        except BaseException:
            self._context.destroy(linger=0)
            raise

    def _listen(self, address: str) -> str:
        self._socket = socket = self._context.socket(zmq.ROUTER)
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        socket.sndhwm = socket.rcvhwm = wire.QUEUE
        socket.maxmsgsize = wire.largest_frame(self._schema)
        socket.router_mandatory = socket.router_handover = 1
        socket.ipv6 = "[" in address
        # Without a handler at this address, CURVE admits whoever knows the server's public key.
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._poller.register(self._gate, zmq.POLLIN)
        socket.curve_server, socket.curve_secretkey = True, self._keys.secret
        access.require_vacant(address)
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise OSError(
                f"The server cannot listen on {address}: {zmq.strerror(error.errno or 0)}. Give an IP address of "
                "this machine and a free port; port 0 picks one."
            ) from error
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def serve(self, done: Callable[[], bool]) -> None:
        """Answer requests until ``done``, which is asked several times a second."""
        while not done():
            deadline = time.monotonic() + _TICK
            while (left := deadline - time.monotonic()) > 0:
                for socket, _ in self._poller.poll(math.ceil(1000 * left)):
                    if socket is self._socket:
                        self._answer(*socket.recv_multipart(copy=False))
                    else:
                        self._check_key(*socket.recv_multipart())
            self._call_the_roll()

    def summary(self) -> ServerSummary:
        counts, roster = self.store.tally(0), self._roster
        live, finished, lost = map(roster.count, ("live", "finished", "lost"))
        return ServerSummary(
            roster.joined,
            live,
            finished,
            lost,
            counts.pushes,
            counts.steps,
            counts.tally,
            self._refused,
            self._staleness,
        )

    def close(self) -> None:
        self._context.destroy(linger=1000)  # The last goodbye's answer may still be on its way out.

    def _check_key(self, version: bytes, request: bytes, _: bytes, peer: bytes, *rest: bytes) -> None:
        """Answer ZeroMQ's question whether to admit a client (ZAP, RFC 27)."""
        _, mechanism, *credentials = rest
        known = mechanism == b"CURVE" and z85.encode(credentials[0]) in self._keys.clients
        if not known:
            self._note_refusal(f"The key of the client at {peer.decode(errors='replace')} is unknown.")
        self._gate.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def _note_refusal(self, reason: str) -> None:
        self._refused += 1
        logger.log(logging.WARNING if self._refused <= _MOST_WARNINGS else logging.DEBUG, "Refused: %s", reason)

    def _send(self, name: bytes, *frames: Any) -> bool:
        """False if the peer is not connected. To one whose queue is full nothing is sent: it will ask again."""
        try:
            # Nothing writes to a reply's rows, so ZeroMQ may read them later.
            self._socket.send_multipart([name, *frames], zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return error.errno == zmq.EAGAIN
        return True

    def _answer(self, sender: zmq.Frame, header: zmq.Frame, *frames: zmq.Frame) -> None:
        name, number = sender.bytes, 0
        try:
            request = Request.unpack(header.bytes)
            number, rows = request.number, self._checked(request, frames)
            if request.kind == Kind.HELLO:
                self._roster.join(name)
            worker = self._roster.hear(name)
        except MessageError as error:
            self._note_refusal(str(error))
            self._send(name, Response(Status.REFUSED, number).pack(), str(error).encode()[: 2**15])
            return
        if worker.response is None or number > worker.response.number:
            reply = self._carry_out(request, rows, worker)
            status = Status.APPLIED if reply.applied else Status.DONE
            worker.response = Response(status, number, worker.number, reply.clock, reply.staleness, *reply.counts)
            worker.rows = wire.encode(request.kind, reply.rows, self._schema)
        if worker.rows is None:
            reason = b"The server gave this worker up for lost, and no longer has its answer. Restart the worker."
            self._send(name, Response(Status.REFUSED, number).pack(), reason)
        elif number == worker.response.number:  # An older request has been answered, and nobody waits for it.
            self._send(name, worker.response.pack(), worker.rows)

    def _checked(self, request: Request, frames: tuple[zmq.Frame, ...]) -> np.ndarray:
        """The rows of a request that is fit to be carried out."""
        schema = self._schema
        if request.fingerprint != self._fingerprint:
            raise MessageError(f"{wire.OTHER_LAYOUT}{schema.layout}.")
        if request.kind not in list(Kind):
            raise MessageError(f"There is no request of kind {request.kind}.")
        if len(frames) != 1:
            raise MessageError(f"A message has 2 frames, not {1 + len(frames)}.")
        count = {Kind.PUSH: schema.push_rows, Kind.EDIT: 1, Kind.WRITE: schema.rows}.get(Kind(request.kind), 0)
        rows = wire.decode(request.kind, frames[0].buffer, count, schema)
        counts = self.store.tally(0)
        room = 2**62 - max(counts.steps, counts.tally)
        if not (0 <= request.amount < room and 0 <= request.clock < room and 0 <= request.seen <= counts.pushes):
            raise MessageError(
                "A count in the header is out of range. If the server has restarted, restart the worker."
            )
        if request.kind == Kind.PUSH and not (math.isfinite(request.rate) and np.isfinite(rows).all()):
            raise MessageError("The push holds NaN or infinite values.")
        if request.kind == Kind.REPORT and not np.isfinite(rows[schema.ledger.recent :]).all():
            raise MessageError("The report holds NaN or infinite totals or moments.")
        return rows

    def _carry_out(self, request: Request, rows: np.ndarray, worker: Worker) -> Reply:
        store = self.store
        match request.kind:
            case Kind.PUSH:
                reply = store.push(Push(rows, request.seen, request.rate, request.amount, request.with_change))
                self._staleness = self._staleness._after(reply)
                return reply
            case Kind.PULL:
                return store.pull()
            case Kind.EDIT:
                return store.edit(rows[0])
            case Kind.REPORT:
                return store.report(request.amount, rows, request.with_change)
            case Kind.READ:
                return store.read()
            case Kind.WRITE:
                store.write(rows, request.amount, request.clock)
            case Kind.GOODBYE:
                worker.state = "finished"
        return Reply(np.empty(0), store.tally(request.amount if request.kind == Kind.TALLY else 0))

    def _call_the_roll(self) -> None:
        """Find the lost workers. Only a send reveals a closed connection, so quiet ones are sent an empty frame."""
        now = self._roster.clock.read()
        for name, worker in self._roster.live().items():
            if now - max(worker.heard, worker.probed) > _RECONNECT:
                worker.probed = now
                worker.cut_off = None if self._send(name, b"") else worker.cut_off or now
            if now - worker.heard > self._silence or worker.probed > (worker.cut_off or math.inf):
                logger.warning(
                    "Worker %d is lost: nothing has come from it for %.0f s.", worker.number, now - worker.heard
                )
                worker.state, worker.rows = "lost", None
