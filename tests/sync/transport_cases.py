"""What each rank does for test_transports.py. A rank can make the others' vectors too, and so checks its own sums."""

import contextlib
import hashlib
import re
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from accel_opt.sync import timing
from accel_opt.sync.allreduce import HOST_TRANSPORTS, AllReduce
from tests.ranks import message_of, two_nodes

# Fewer values than ranks, a small vector, and a large one. None divides evenly.
LENGTHS = [1, 1_009, 100_003]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def nodes_for(world, transport):
    return two_nodes(world) if transport == "hierarchical" else contextlib.nullcontext()


def vectors(world, length, turn):
    return np.random.default_rng(turn).standard_normal((world.size, length), np.float32)


def exercise(world, ranks, length):
    """Operations in a random order, with a random rank late, so that a buffer reused too early would show."""
    plan, digest, errors = np.random.default_rng(length), hashlib.sha256(), [0]
    own = ranks.spans[world.rank]
    for turn in range(20):
        everyone, scales = vectors(world, length, turn), plan.choice([0, 1, 2.5], world.size)
        expected = scales @ everyone
        mine, scale = everyone[world.rank].copy(), float(scales[world.rank])
        if not scale:
            mine[:] = np.nan
        operation, late = plan.integers(3), plan.integers(world.size) == world.rank
        if operation == 0:
            result, note = ranks.all_reduce(mine, scale, [scale, turn])
        elif operation == 1:
            (result, note), expected = ranks.reduce_scatter(mine, scale, [scale, turn]), expected[own]
        else:
            expected = np.zeros(length)
            for rank, span in enumerate(ranks.spans):
                expected[span] = everyone[rank, span]
            note = ranks.total([scale, turn]) if turn % 2 else [scales.sum(), turn * world.size]
            result = ranks.all_gather(everyone[world.rank, own])
        time.sleep(0.002 * late)
        errors += [np.abs(result - expected).max(initial=0), *np.subtract(note, [scales.sum(), turn * world.size])]
        digest.update(result.tobytes() if operation != 1 else b"")
    covered = sorted(index for span in ranks.spans for index in range(length)[span]) == list(range(length))
    return {"error": np.abs(errors).max(), "digest": digest.hexdigest(), "covered": covered}


def case_sums(world):
    found = {}
    for transport in HOST_TRANSPORTS:
        with nodes_for(world, transport):
            for length in LENGTHS:
                ranks = AllReduce(world, length, "float32", "a sum", transport=transport, note_length=2)
                found[f"{transport} {length}"] = exercise(world, ranks, length)
                ranks.close()
    return found


def case_rounding(world):
    """The error of one mean, and of the average of 100, each relative to the largest value."""
    found, everyone = {}, vectors(world, 1_009, 0)
    weights = [1000.0] + [1.0] * 99
    for transport in ("hierarchical", "mpi"):
        for operation in ("all_reduce", "reduce_scatter"):
            with nodes_for(world, transport):
                ranks = AllReduce(world, 1_009, "float32", "a sum", transport=transport, wire=BFLOAT16)
                span = slice(None) if operation == "all_reduce" else ranks.spans[world.rank]
                errors = []
                for weight in weights:
                    total, [everyones] = getattr(ranks, operation)(everyone[world.rank], weight, [weight])
                    errors.append((total / everyones - everyone.mean(axis=0)[span]) / np.abs(everyone).max())
                    ranks.commit()
                found[f"{transport} {operation}"] = [np.abs(errors).max(), np.abs(np.mean(errors, axis=0)).max()]
    return found


def case_choice(world):
    alone = AllReduce(world, 5, "float32", "a sum")
    with two_nodes(world):
        apart = AllReduce(world, 5, "float32", "a sum").kind
        refusal = message_of(lambda: AllReduce(world, 5, "float32", "a sum", transport="shared_memory"))
    wrong = message_of(alone, np.zeros(4))
    alone.close()
    return [alone.kind, apart, refusal, wrong, message_of(alone, np.zeros(5))]


def case_booking(world):
    """The seconds booked while rank 0 is late by 0.3."""
    found = {}
    for transport in HOST_TRANSPORTS:
        with nodes_for(world, transport):
            ranks = AllReduce(world, 100_003, "float32", "a sum", transport=transport)
            before = dict(timing.spent)
            time.sleep(0.3 * (world.rank == 0))
            ranks(np.ones(100_003))
            found[transport] = {name: timing.spent[name] - before[name] for name in ("waiting", "communication")}
    return found


def case_dropped(world):
    """Ten sums that nobody closes. Rank 0 alone keeps a result of the first."""
    before = len(world._windows)
    for turn in range(10):
        total = AllReduce(world, 100_003, "float32", "a sum")(np.full(100_003, turn + 1))
        if turn == 0:
            kept = total if world.rank == 0 else total.copy()
    return {"windows": len(world._windows) - before, "kept": set(kept.tolist()) == {world.size}}


def case_files(world):
    """Except for Open MPI's own. Its launcher removes those, as test_failures.py sees."""
    world.barrier()
    names = re.findall(r"/dev/shm/(?!vader_segment|sm_segment)\S+", Path("/proc/self/maps").read_text())
    return [name for name in names if Path(name).exists()]
