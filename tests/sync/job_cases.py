"""What each rank does for test_job.py."""

import contextlib
import gc
import os
import weakref
from pathlib import Path
from unittest import mock

import numpy as np

from accel_opt.sync import job
from accel_opt.sync.allreduce import AllReduce
from tests.ranks import message_of


def case_identity(world):
    return [world.rank, world.size, world.local_rank, sorted(os.sched_getaffinity(0))]


def case_gather(world):
    return [len(text) for text in world.gather("x" * 300 * world.rank)]


def case_broadcast(world):
    return world.broadcast(np.arange(6).reshape(2, 3).T + world.rank)


def case_sum(world):
    values = np.random.default_rng(world.rank).normal(size=100_003).astype("float32")
    return AllReduce(world, len(values), "float32", "a sum")(values)[::1000]


def case_threads(world):
    """How many threads XLA computes with, and the sets of cores that any thread may use."""
    world.use_device("cpu")
    tasks = list(Path("/proc/self/task").iterdir())
    return {
        "xla": sum("XLAEigen" in (task / "comm").read_text() for task in tasks),
        "cores": [list(cores) for cores in {tuple(sorted(os.sched_getaffinity(int(task.name)))) for task in tasks}],
    }


def case_broadcast_in_pieces(world):
    with mock.patch.object(job, "LARGEST_PIECE", 20), mock.patch.object(world, "_comm", wraps=world._comm) as comm:
        arrays = [world.broadcast(np.arange(length) + world.rank) for length in (6, 0)]
    return {"arrays": arrays, "pieces": [call.args[0].nbytes for call in comm.Ibcast.call_args_list]}


@contextlib.contextmanager
def too_late_for_rank_0(world):
    """The others start only when rank 0 has run out of time."""
    watch, everyone = world._watch, world._mpi.COMM_WORLD
    if world.rank:
        everyone.Barrier()
        yield
    else:
        with mock.patch.object(watch, "timeout", 0.01):
            yield
        everyone.Barrier()
        watch.complete()


def case_caught_time_out(world):
    """For a short sum and a gather: what was raised, and whether the buffer that MPI was given still exists."""
    add, buffers = AllReduce(world, 4, "float32", "a sum", transport="mpi"), []

    def noted(array):
        buffers.append(weakref.ref(array))
        return array

    def gather():
        world._watch.collective(world._comm.Iallgather(np.ones(4), noted(np.empty((world.size, 4)))), "a gather")

    found = []
    for call in (lambda: add(noted(np.ones(4, "float32"))), gather):
        with too_late_for_rank_0(world):
            message = message_of(call)
            gc.collect()
            found.append([message, buffers[-1]() is not None])
    return found
