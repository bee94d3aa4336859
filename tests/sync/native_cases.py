"""What each rank does for test_native.py. A rank can make the others' vectors too, and so checks its own sums."""

import gc
import hashlib
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt._native import load
from accel_opt.graph.residency import wide_types
from accel_opt.sync import timing
from accel_opt.sync.collectives.native import NativeCollectives, can_serve
from tests.ranks import message_of, two_nodes

FLOAT32, WELL = np.dtype(np.float32), np.int32(0)


def in_order(rows):
    return sum(rows[1:], rows[0])


def exercise(world, length, dtype):
    """A random rank reads late, and now and then comes so late that the wait passes to Python."""
    ranks, plan, digest = NativeCollectives(world, length, dtype), np.random.default_rng(length), hashlib.sha256()
    own, wrong = ranks.spans[world.rank], 0

    @jax.jit
    def everything(vector, scale):
        note = jnp.stack([jnp.ones_like(scale) * (world.rank == 0), scale])
        mean = ranks.mean(vector, scale, note, None, WELL, scatter=False)
        chunk = ranks.mean(vector, scale, note, None, mean.fault, scatter=True)
        first, fault = ranks.all_gather(chunk.vector, vector, chunk.fault)
        second, fault = ranks.all_gather(-chunk.vector, vector, fault)
        longer, fault = ranks.total(jnp.stack([first, second]), fault)
        return mean.vector, mean.note, chunk.vector, first, second, longer, fault

    for turn in range(6):
        everyone, scales = plan.standard_normal((world.size, length), dtype), plan.choice([0, 1, 2.5], world.size)
        total = in_order(scales.astype(dtype)[:, None] * everyone)
        mine = everyone[world.rank] if scales[world.rank] else np.full(length, np.nan, dtype)
        time.sleep(0.05 * (turn % 2) * (plan.integers(world.size) == world.rank))
        found = everything(mine, dtype.type(scales[world.rank]))
        longer = in_order([np.stack([total, -total])] * world.size)
        expected = total, [1, scales.sum()], total[own], total, -total, longer, 0
        wrong += sum(not np.array_equal(*pair) for pair in zip(found, expected, strict=True))
        digest.update(np.asarray(found[0]).tobytes())
    return [wrong, digest.hexdigest()]


def case_sums(world):
    """Fewer values than ranks, a small vector, and one of several slots. None divides evenly."""
    assert can_serve(world, 1, FLOAT32, load)
    found = [exercise(world, length, FLOAT32) for length in (1, 1_009, 300_007)]
    with wide_types():
        return [*found, exercise(world, 40_009, np.dtype(np.float64))]


def case_two_nodes(world):
    with two_nodes(world):
        return can_serve(world, 1, FLOAT32, load)


def watched(ranks, function, *arguments):
    with ranks.watching():
        results = jax.block_until_ready(function(*arguments))
    return results, message_of(ranks.raise_failure)


def case_booking(world):
    """The seconds booked as waiting while rank 0 is late by 0.3."""
    ranks = NativeCollectives(world, 5, FLOAT32)
    total = jax.jit(ranks.total)
    total(np.ones(5, np.float32), WELL)[0].block_until_ready()
    before = timing.spent["waiting"]
    time.sleep(0.3 * (world.rank == 0))
    watched(ranks, total, np.ones(5, np.float32), WELL)
    return timing.spent["waiting"] - before


def case_out_of_step(world):
    ranks, values = NativeCollectives(world, 5, FLOAT32), np.ones(3 + (world.rank == 1), np.float32)
    (total, fault), message = watched(ranks, jax.jit(ranks.total), values, WELL)
    return [bool(np.isnan(total).all()), int(fault), message]


def case_interrupted(world):
    """Rank 0 is alone in a gather when a signal's handler raises: under our watch, and in a user's own program."""
    ranks, old, found = NativeCollectives(world, 5, FLOAT32), np.arange(5, dtype=np.float32), None

    def ring(*_):
        raise OSError("the alarm")

    if world.rank == 0:
        arguments = np.ones(ranks.width, np.float32), old, WELL
        gather, previous = jax.jit(ranks.all_gather).lower(*arguments).compile(), signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        (whole, fault), message = watched(ranks, gather, *arguments)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        found = [whole.tolist(), int(fault), message, message_of(lambda: jax.block_until_ready(gather(*arguments)))]
        signal.signal(signal.SIGALRM, previous)
    return world.gather(found)[0]


def case_outlived(world):
    ranks, values = NativeCollectives(world, 5, FLOAT32), np.ones(5, np.float32)
    lowered = jax.jit(lambda: ranks.total(values, WELL)).lower()
    program, ranks = lowered.compile(), None
    gc.collect()
    return ["callback" in lowered.as_text(), message_of(lambda: jax.block_until_ready(program()))]
