"""A worker's part in a run: reaching the store, and the moments at which ranks wait for each other."""

import itertools
import os
import threading
import time

import numpy as np
import zmq

from ..address import meeting_point
from ..job import World
from .access import ClientKeys, ServerKeys
from .client import RemoteStore
from .server import Server
from .shared_memory import SharedMemoryStore
from .store import Counts, Reply, Schema, Store, Update

STORES = ("auto", "shared_memory", "server")

# Ctrl-C reaches every rank, and each then asks for the central state. Rank 0 serves for so many seconds more.
_LAST_CALL = 2.0

_serial_numbers = itertools.count()


class Guest:
    """A worker of a server that runs by itself. It knows of no other worker, and waits for none."""

    def __init__(self, schema: Schema, address: str, keys: str | os.PathLike[str] | None) -> None:
        remote = RemoteStore(schema, address, keys=None if keys is None else ClientKeys.load(keys))
        self.store: Store = remote
        self.worker = remote.worker

    def restore(self, rows: np.ndarray, steps: int, clock: int) -> Reply:
        """Replace the central state, and pull."""
        self.store.write(rows, steps, clock)
        return self.store.pull()

    def finish(self) -> Reply:
        """The central state as this worker leaves it."""
        return self.store.read()

    def close(self, *, orderly: bool) -> None:
        self.store.close(orderly=orderly)


class Member:
    """A rank of a job that holds its own store. Making one, ``restore`` and ``finish`` are collective."""

    def __init__(self, world: World, kind: str, schema: Schema, update: Update) -> None:
        world.require_same([kind, repr(schema)], name="the asynchronous strategy's options and rule")
        self._world, self.worker = world, world.rank
        self._name = f"asynchronous optimizer {world.gather(next(_serial_numbers), name='a new store')[0]}"
        self._host: _Host | None = None
        if kind == "server" or (kind == "auto" and world.local_size < world.size):
            self.store: Store = self._start_server(schema, update)
        else:
            self.store = SharedMemoryStore.among(world, schema, update)
        # A rank that waits for the others is patient for as long as they are seen to work.
        self._activities = world._watch.activities if world.size > 1 else []
        self._activities.append(self._activity)

    def _activity(self) -> Counts:
        return self.store.tally(0)

    def _start_server(self, schema: Schema, update: Update) -> Store:
        """Each side makes its own pair of keys, and only the public halves travel."""
        world, (public, secret) = self._world, zmq.curve_keypair()
        host, clients = meeting_point(world), world.gather(public.decode(), name="the ranks' keys")
        offer = None
        if world.rank == 0:
            server_public, server_secret = zmq.curve_keypair()
            keys = ServerKeys(server_secret, frozenset(key.encode() for key in clients))
            # MPI watches over the ranks, so the server gives up on none.
            server = Server(schema, update, f"tcp://{host}:*", keys=keys, silence=float("inf"))
            self._host = _Host(server)
            offer = [server.address, server_public.decode()]
        address, key = world.gather(offer, name="the server's address")[0]
        return RemoteStore(schema, address, keys=ClientKeys(secret, key.encode()))

    def restore(self, rows: np.ndarray, steps: int, clock: int) -> Reply:
        """Replace the central state by rank 0's. Every rank pulls it before any pushes again."""
        self._world.barrier(name=f"the loading of {self._name}")
        if self._world.rank == 0:
            self.store.write(rows, steps, clock)
        self._world.barrier(name=f"the loading of {self._name}")
        reply = self.store.pull()
        self._world.barrier(name=f"the loading of {self._name}")
        return reply

    def finish(self) -> Reply:
        """Wait for every rank, and return the final state."""
        self._world.barrier(name=f"close() of {self._name}")
        final = self.store.read()
        self._activities.remove(self._activity)  # The server may be gone by the end of the next wait.
        self._world.barrier(name=f"close() of {self._name}")
        return final

    def close(self, *, orderly: bool) -> None:
        if self._activity in self._activities:
            self._activities.remove(self._activity)
        self.store.close(orderly=False)  # The job's own server needs no goodbye.
        if self._host:
            if not orderly and self._world.size > 1:
                time.sleep(_LAST_CALL)
            self._host.stop()


class _Host:
    """Runs a server on a thread of this process."""

    def __init__(self, server: Server) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=[server], name="accel-opt server", daemon=True)
        self._thread.start()

    def _serve(self, server: Server) -> None:
        try:
            server.serve(self._stopping.is_set)
        finally:
            server.close()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
