"""What each rank does for test_job.py."""

import os

import numpy as np

from sync.allreduce import AllReduce


def case_identity(world):
    return [world.rank, world.size, world.local_rank, sorted(os.sched_getaffinity(0))]


def case_gather(world):
    return [len(text) for text in world.gather("x" * 300 * world.rank)]


def case_broadcast(world):
    return world.broadcast(np.arange(6).reshape(2, 3).T + world.rank)


def case_sum(world):
    values = np.random.default_rng(world.rank).normal(size=100_003).astype("float32")
    return AllReduce(world, len(values), "float32", "a sum")(values)[::1000]
