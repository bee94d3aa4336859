"""The ZeroMQ server and its client, on loopback. Raw messages are packed here as the manual describes them."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import stat
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from socket import AF_UNIX, create_server

import numpy as np
import pytest
import zmq

from accel_opt.sync.stores import Push, Schema, StoreError, client
from accel_opt.sync.stores.access import ClientKeys, ServerKeys, create_keys, endpoint, is_local
from accel_opt.sync.stores.client import RemoteStore
from accel_opt.sync.stores.server import Server
from accel_opt.sync.waiting import poll
from tests.sync.sockets import owners_socket

pytestmark = pytest.mark.graphless
SCHEMA = Schema(length=6, dtype="float32", n_chunks=2, meaning="adding")
ONES = np.ones((1, 6), "<f4")
HELLO, PUSH, PULL, TALLY = 1, 2, 3, 5
REFUSED = 2


def add(chunk, push, clock):
    chunk += push.rows
    return chunk


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "30")
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def start(*arguments, schema=SCHEMA, update=add, **options):
        server, stop = Server(schema, update, *arguments, **options), threading.Event()
        stack.callback(server.close)
        stack.callback(stack.enter_context(ThreadPoolExecutor()).submit(server.serve, stop.is_set).result)
        stack.callback(stop.set)
        return server

    return start


@pytest.fixture
def connect(stack):
    def start(address, schema=SCHEMA, **options):
        store = RemoteStore(schema, address, **options)
        stack.callback(store.close, orderly=False)
        return store

    return start


@pytest.fixture
def raw(stack):
    return lambda kind=zmq.DEALER: stack.enter_context(owners_socket(kind))


def header(kind, number, *, version=1, schema=SCHEMA, seen=0, amount=1):
    fingerprint = hashlib.sha256(schema.layout.encode()).digest()[:8]
    return struct.pack("<4sHHQ8sqqqd?", b"AOPS", version, kind, number, fingerprint, seen, amount, 0, 0.0, False)


def ask(socket, *frames):
    """The status, the number and the second frame of the reply."""
    socket.send_multipart(frames)
    while len(reply := socket.recv_multipart()) == 1:
        pass
    return *struct.unpack_from("<4sHHQ", reply[0])[2:], reply[1]


def listening(path):
    listener = create_server(str(path), family=AF_UNIX)
    listener.settimeout(30)
    return listener


def returns_soon(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_workers_get_their_own_numbers_and_say_goodbye(serve, connect, transport, tmp_path_factory):
    server = serve() if transport == "tcp" else serve(f"ipc://{tmp_path_factory.mktemp('s')}/s")
    first, second = connect(server.address), connect(server.address)
    first.push(Push(ONES, 0))
    reply = second.push(Push(2 * ONES, 0, with_change=True))
    assert (reply.rows.tolist(), reply.staleness) == ([[3] * 6, [2] * 6], 1)
    first.close()
    assert [first.worker, second.worker, connect(server.address).worker] == [0, 1, 2]
    summary = server.summary()
    assert (summary.joined, summary.live, summary.finished, summary.staleness.mean) == (3, 2, 1, 0.5)


def test_bad_messages_are_refused_and_the_server_lives_on(serve, raw):
    server, socket, other = serve(), raw(), dataclasses.replace(SCHEMA, meaning="another shape")
    socket.connect(server.address)
    assert b"does not know this worker" in ask(socket, header(PUSH, 1), ONES)[2]
    ask(socket, header(HELLO, 1), b"")
    bad = [
        (b"not in accel-opt's wire format", [b""]),
        (b"not in accel-opt's wire format", [b"hello there", ONES]),
        (b"wire version 2, not 1", [header(PUSH, 2, version=2), ONES]),
        (b"header has 56 bytes, not 57", [header(PUSH, 2)[:-1], ONES]),
        (b"another layout", [header(PUSH, 2, schema=other), ONES]),
        (b"no request of kind 99", [header(99, 2), ONES]),
        (b"2 frames, not 1", [header(PUSH, 2)]),
        (b"2 frames, not 3", [header(PUSH, 2), ONES, ONES]),
        (b"20 bytes of values, not 24", [header(PUSH, 2), ONES[:, :5].copy()]),
        (b"48 bytes of values, not 24", [header(PUSH, 2), ONES.astype("float64")]),
        (b"NaN or infinite", [header(PUSH, 2), np.inf * ONES]),
        (b"out of range", [header(PUSH, 2, seen=5), ONES]),
        (b"out of range", [header(TALLY, 2, amount=2**63 - 1), b""]),
    ]
    for reason, frames in bad:
        status, _, text = ask(socket, *frames)
        assert status == REFUSED and reason in text
    assert ask(socket, header(PUSH, 2), ONES)[2] == ONES.tobytes()
    assert (server.summary().refused, server.summary().pushes) == (len(bad) + 1, 1)


def test_an_oversized_frame_only_cuts_its_own_connection(serve, raw, connect):
    server, socket = serve(), raw()
    with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        socket.connect(server.address)
        socket.send_multipart([header(PUSH, 1), bytes(2**20)])
        assert monitor.poll(30_000)
        socket.disable_monitor()
    assert connect(server.address).push(Push(ONES, 0)).counts.pushes == 1


def test_a_worker_with_another_layout_is_told_both(serve, connect):
    with pytest.raises(StoreError, match="which has: 6 float32.*This worker has: 7 float32"):
        connect(serve().address, dataclasses.replace(SCHEMA, length=7))


def test_a_repeated_or_overtaken_request_is_carried_out_once(serve, raw):
    server, socket = serve(), raw()
    socket.connect(server.address)
    ask(socket, header(HELLO, 1), b"")
    assert ask(socket, header(PUSH, 2), ONES) == ask(socket, header(PUSH, 2), ONES) == (1, 2, ONES.tobytes())
    assert ask(socket, header(TALLY, 3, amount=5), b"") == ask(socket, header(TALLY, 3, amount=5), b"")
    socket.send_multipart([header(PUSH, 2), ONES])
    assert ask(socket, header(PULL, 4), b"") == (0, 4, ONES.tobytes())
    assert (server.summary().pushes, server.summary().tally) == (1, 5)


def test_retries_to_a_slow_server_apply_once_and_late_replies_are_ignored(serve, connect, monkeypatch):
    def slow(chunk, push, clock):
        time.sleep(0.03)
        return add(chunk, push, clock)

    monkeypatch.setattr(client, "_FIRST_RETRY", 0.002)
    store = connect(serve(update=slow).address)
    for number in range(1, 5):
        assert store.push(Push(ONES, 0)).rows.tolist() == [[number] * 6]
        assert store.tally(10).tally == 10 * number


def test_a_lost_request_is_sent_again_and_a_newer_server_is_named(raw, connect, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_RETRY", 0.01)
    mock = raw(zmq.ROUTER)
    mock.bind("tcp://127.0.0.1:*")
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(connect, mock.last_endpoint.decode())
        first, again = mock.recv_multipart(), mock.recv_multipart()
        mock.send_multipart([first[0], struct.pack("<4sH", b"AOPS", 2), b""])
        assert first == again
        with pytest.raises(StoreError, match="wire version 2, not 1"):
            joining.result()


def test_replies_to_a_worker_that_reads_none_do_not_pile_up(serve, raw, connect):
    schema = dataclasses.replace(SCHEMA, length=2**18)
    server, socket = serve(schema=schema), raw()
    socket.rcvhwm, socket.rcvbuf = 1, 2**16
    socket.connect(server.address)
    socket.send_multipart([header(HELLO, 1, schema=schema), b""])
    for number in range(2, 202):
        socket.send_multipart([header(PULL, number, schema=schema), b""])
    socket.send_multipart([header(TALLY, 202, schema=schema), b""])
    other = connect(server.address, schema)
    assert poll(lambda: other.tally(0).tally, 30)
    kept = 0
    while socket.poll(200):
        kept += len(socket.recv_multipart()[-1]) == 2**20
    assert 0 < kept < 50  # The queue, and what the kernel's buffers took.


def test_a_worker_is_lost_by_silence_or_a_closed_connection_and_may_return(serve, connect):
    impatient, patient = serve(silence=0.2), serve()
    quiet, idle = connect(impatient.address), connect(patient.address)
    connect(patient.address).close(orderly=False)
    assert poll(lambda: impatient.summary().lost and patient.summary().lost, 20)
    assert quiet.push(Push(ONES, 0)).applied and idle.push(Push(ONES, 0)).applied
    quiet.close()
    assert (impatient.summary().finished, impatient.summary().lost) == (1, 0)
    assert (patient.summary().live, patient.summary().lost) == (1, 1)


def test_a_server_that_never_answers(raw, connect, monkeypatch):
    mock = raw(zmq.ROUTER)
    mock.bind("tcp://127.0.0.1:*")
    monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "0.2")
    with pytest.raises(StoreError, match="did not answer within 0.2 s. Check the address"):
        connect(mock.last_endpoint.decode())


@pytest.mark.parametrize("with_keys", [False, True])
def test_a_worker_outlasts_a_server_that_dies_within_the_handshake(serve, connect, with_keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    keys = create_keys(folder) if with_keys else None
    with ThreadPoolExecutor() as pool:
        with listening(folder / "s") as dying:
            joining = pool.submit(connect, f"ipc://{folder}/s", keys=keys and ClientKeys.load(keys))
            dying.accept()[0].close()
        serve(f"ipc://{folder}/s", keys=keys and ServerKeys.load(keys))  # Over the socket's file, which has stayed.
        assert joining.result().push(Push(ONES, 0)).applied


def test_a_second_server_leaves_a_live_ipc_path_alone(serve, connect, tmp_path_factory):
    first = serve(f"ipc://{tmp_path_factory.mktemp('s')}/s")
    with pytest.raises(OSError, match="cannot listen on.*in use"):
        serve(first.address)
    connect(first.address)
    assert first.summary().joined == 1


def test_a_request_that_nobody_took_does_not_hold_up_the_exit(monkeypatch, tmp_path_factory):
    context = zmq.Context()
    monkeypatch.setattr(zmq.Context, "instance", lambda: context)
    monkeypatch.setenv("ACCEL_OPT_TIMEOUT", "0.05")
    with pytest.raises(StoreError, match="did not answer"):
        RemoteStore(SCHEMA, f"ipc://{tmp_path_factory.mktemp('s')}/s")
    assert returns_soon(context.term)


def test_replies_that_nobody_takes_do_not_hold_up_a_servers_end(raw):
    schema = dataclasses.replace(SCHEMA, length=2**21)
    server, socket = Server(schema, add), raw()
    socket.rcvhwm, socket.rcvbuf = 1, 2**16
    socket.connect(server.address)
    for number, kind in enumerate([HELLO, PULL, PULL, PULL, PULL, TALLY], 1):
        socket.send_multipart([header(kind, number, schema=schema), b""])
    server.serve(lambda: server.summary().tally)
    assert returns_soon(server.close)


def test_a_reply_that_waits_in_the_queue_is_not_changed_by_later_pushes(serve, raw):
    schema = dataclasses.replace(SCHEMA, length=2**21)  # Far more than the kernel's buffers take.
    server, socket, ones = serve(schema=schema), raw(), np.ones(schema.length, "<f4")
    socket.rcvhwm, socket.rcvbuf = 1, 2**16
    socket.connect(server.address)
    ask(socket, header(HELLO, 1, schema=schema), b"")
    for count in range(1, 5):  # This side takes in two replies unasked, so the third waits at the server.
        socket.send_multipart([header(PUSH, 1 + count, schema=schema), ones])
        assert poll(lambda count=count: server.summary().pushes == count, 30)
    replies = (frames for frames in iter(socket.recv_multipart, None) if len(frames) == 2)
    values = [np.frombuffer(next(replies)[1], "<f4") for _ in range(4)]
    assert [(row.min(), row.max()) for row in values] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_only_known_keys_are_admitted(serve, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_MOST_CLOSES", 2)
    ours, theirs = create_keys(tmp_path / "ours"), create_keys(tmp_path / "theirs")
    server, good, foreign = serve(keys=ServerKeys.load(ours)), ClientKeys.load(ours), ClientKeys.load(theirs)
    for keys, cause in [
        (None, "probably requires keys"),
        (ClientKeys(foreign.secret, good.server), "does not know this worker's key"),
        (ClientKeys(good.secret, foreign.server), "server.key is from another server"),
    ]:
        with pytest.raises(StoreError, match=f"turned this worker away.*{cause}"):
            connect(server.address, keys=keys)
    with pytest.raises(StoreError, match="runs without keys"):
        connect(serve().address, keys=good)
    assert connect(server.address, keys=good).push(Push(ONES, 0)).applied
    assert server.summary().joined == 1
    shutil.copy(theirs / "client.key", ours / "guest.key")
    assert connect(serve(keys=ServerKeys.load(ours)).address, keys=ClientKeys(foreign.secret, good.server)).worker == 0


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_by_default_only_the_owner_is_admitted(serve, connect, stack, transport, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(client, "_MOST_CLOSES", 2)
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("h")))
    stack.callback(os.umask, os.umask(0))
    server = serve() if transport == "tcp" else serve(f"ipc://{home}/s")
    assert connect(server.address).push(Push(ONES, 0)).applied
    assert (home / ".accel-opt/secret").exists() and not any(path.stat().st_mode & 0o077 for path in home.rglob("*"))
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("h")))
    with pytest.raises(StoreError, match="only its owner's processes"):
        connect(server.address)
    with zmq.Context.instance().socket(zmq.DEALER) as keyless:
        keyless.linger = 0
        keyless.connect(server.address)
        keyless.send_multipart([header(HELLO, 1), b""])
        assert not keyless.poll(300)
    assert server.summary().joined == 1


def test_the_owners_secret_needs_no_home_and_must_be_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: ClientKeys.of_owner(), range(8)))) == 1
    (secret,) = tmp_path.glob("*/*")
    secret.chmod(0o640)
    with pytest.raises(ValueError, match="Other users may open"):
        ServerKeys.of_owner()
    monkeypatch.setattr(os, "geteuid", lambda: secret.stat().st_uid + 1)
    with pytest.raises(OSError, match="no private place.*belongs to another user"):
        ServerKeys.of_owner()


def test_a_keys_folder_is_private_and_checked(tmp_path):
    folder = create_keys(tmp_path / "keys")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700] + [0o600] * 4
    with pytest.raises(FileExistsError, match="already has server.key"):
        create_keys(folder)
    (folder / "client.key").unlink()
    with pytest.raises(ValueError, match="no client's public key"):
        ServerKeys.load(folder)
    (folder / "server.key").write_text('public-key = "short"')
    with pytest.raises(ValueError, match="server.key holds no valid CURVE key"):
        ClientKeys.load(folder)
    with pytest.raises(FileNotFoundError, match="client.key_secret is missing"):
        ClientKeys.load(tmp_path)


def test_beyond_loopback_a_server_needs_keys(monkeypatch):
    monkeypatch.setattr(Server, "_listen", lambda *_: pytest.fail("It went on to listen."))
    for address in ("tcp://*:5555", "0.0.0.0:0", "tcp://[::]:1", "tcp://eth0:1", "tcp://127.0.0.1.example:1"):
        with pytest.raises(ValueError, match="needs keys"):
            Server(SCHEMA, add, address)
    assert all(is_local(endpoint(text)) for text in ("localhost:1", "tcp://127.0.0.9:1", "[::1]:1", "ipc://a"))


def test_bad_addresses(serve, tmp_path):
    for address in ("udp://127.0.0.1:1", "tcp://127.0.0.1", "127.0.0.1:70000", "127.0.0.1:0", "*:1", 5555):
        with pytest.raises(ValueError, match="must be like"):
            endpoint(address)
    with pytest.raises(OSError, match="cannot listen on.*in use"):
        serve(serve().address)
    (tmp_path / "notes").write_text("kept")
    with pytest.raises(FileExistsError, match="would delete"):
        serve(f"ipc://{tmp_path}/notes")
