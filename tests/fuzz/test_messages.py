"""A server and a worker of our own, on loopback, each facing a peer that sends damaged messages."""

import collections
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

import accel_opt as ao
from accel_opt.sync.stores import Push, Schema, StoreError, client, wire
from accel_opt.sync.stores.wire import Kind, Request, Response, Status
from tests.fuzz import mutations
from tests.sync.sockets import owners_socket

pytestmark = pytest.mark.graphless


def damaged(rng, message, rows):
    """The frames of a message, with one thing wrong. The number stays, so that the answer can be told."""
    frames, choice = [message.pack(), rows.tobytes()], rng.random()
    if choice < 0.5:
        field = rng.choice([name for name in message._fields if name != "number"])
        if field in ("kind", "status"):
            value = rng.randrange(10)
        else:
            value = rng.choice(mutations.FLOATS if field == "rate" else mutations.INTEGERS)
        frames[0] = message._replace(**{field: abs(value) if field == "fingerprint" else value}).pack()
    elif choice < 0.9:
        which = rng.randrange(2)
        frames[which] = mutations.of_bytes(rng, frames[which])
    else:
        frames = rng.choice([frames[:1], frames[::-1], [*frames, b""]])
    return frames


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_the_server_answers_every_message_and_a_refused_one_changes_nothing():
    server = ao.ParameterServer([np.ones(4, "float32")], update_method="adam", strategy=ao.Async(1))
    schema, store, outcomes = server._central.schema, server._server.store, collections.Counter()
    sizes = {Kind.PUSH: 1, Kind.EDIT: 1, Kind.WRITE: schema.rows}

    def ask(socket, frames):
        socket.send_multipart(frames)
        while not socket.poll(100) or len(reply := socket.recv_multipart()) == 1:
            assert not serving.done(), serving.exception()
        return Response.unpack(reply[0]).status

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        serving = pool.submit(server.run)
        stack.callback(server.stop)
        for number, rng in enumerate(mutations.cases(1000)):
            if number % 50 == 0:
                socket = stack.enter_context(owners_socket(zmq.DEALER))
                socket.connect(server.address)
                assert ask(socket, [Request(Kind.HELLO, 1, wire.fingerprint(schema)).pack(), b""]) == Status.DONE
                store.write(np.ones((schema.rows, 4)), 0, 0)
            kind, before = rng.choice([*Kind, Kind.PUSH, Kind.PUSH]), store.read()
            request = Request(kind, number + 2, wire.fingerprint(schema), amount=1, rate=0.1)
            frames = damaged(rng, request, np.ones((sizes.get(kind, 0), 4), "<f4"))
            with contextlib.suppress(wire.MessageError):
                if Request.unpack(frames[0]).number != request.number:
                    continue  # A request older than the latest rightly gets no answer.
            status, after = ask(socket, frames), store.read()
            outcomes[status] += 1
            assert after.clock >= 0 and min(after.counts) >= 0
            if status == Status.REFUSED:
                np.testing.assert_equal(after, before)
            elif status == Status.APPLIED and Request.unpack(frames[0]).rate == 0.1 and frames[1] == b"\0\0\x80?" * 4:
                assert np.isfinite(after.rows).all() or not np.isfinite(before.rows).all() or (before.rows < 0).any()
    assert serving.result()[1].refused == outcomes[Status.REFUSED] and min(map(outcomes.get, Status)) > 20


def test_a_worker_takes_a_sound_reply_or_raises_store_error(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_RETRY", 30)
    schema, outcomes = Schema(length=4, dtype="float32"), collections.Counter()
    ones = np.ones((1, 4), "<f4")
    with owners_socket(zmq.ROUTER) as mock, ThreadPoolExecutor() as pool:
        mock.bind("tcp://127.0.0.1:*")

        def exchange(call, reply_to, rng=None):
            """After a damaged reply comes the sound one, since the worker may rightly ignore the first."""
            asking = pool.submit(call)
            name, header, _ = mock.recv_multipart()
            response, rows = reply_to(Request.unpack(header).number)
            for frames in itertools.chain([damaged(rng, response, rows)] if rng else [], [[response.pack(), rows]]):
                mock.send_multipart([name, *frames])
            return asking.result(30)

        address = mock.last_endpoint.decode()
        store = exchange(lambda: client.RemoteStore(schema, address), lambda n: (Response(Status.DONE, n), b""))
        calls = [
            (lambda: store.push(Push(ones, 0)), lambda n: (Response(Status.APPLIED, n), ones)),
            (store.pull, lambda n: (Response(Status.DONE, n), ones)),
        ]
        for rng in mutations.cases(500):
            try:
                reply = exchange(*rng.choice(calls), rng)
            except StoreError as error:
                assert address in str(error)
                outcomes["refused"] += 1
            else:
                assert reply.rows.shape == (1, 4) and min(*reply.counts, reply.clock, reply.staleness) >= 0
                outcomes["taken"] += 1
        store.close(orderly=False)
    assert min(outcomes["taken"], outcomes["refused"]) > 50
