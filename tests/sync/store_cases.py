"""What each rank does for test_stores.py. Every push adds its row to the parameters."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from accel_opt.sync.stores import Push, Schema
from accel_opt.sync.stores.membership import Member
from tests.ranks import message_of

ONES = np.ones((1, 1000), "float32")


def add(chunk, push, clock):
    before = chunk[0].copy()
    os.sched_yield()  # Invites another rank in, between the read and the write.
    chunk[0] = before + push.rows[0]
    return chunk


def join(world, store, update=add, **options):
    member = Member(world, store, Schema(length=1000, dtype="float32", n_chunks=7, **options), update)
    member.restore(0 * ONES, 0, 0)
    return member


def leave(member):
    final = member.finish()
    member.close(orderly=True)
    return final


def many_pushes(world, store):
    member, seen, totals, torn = join(world, store), 0, [], 0
    for number in range(500):
        seen = member.store.push(Push((1 + world.rank) * ONES, seen)).counts.pushes
        if number % 10 == 0:
            totals.append(member.store.tally(1).tally)
            snapshot = member.store.read()
            torn += len(set(snapshot.rows[0])) > 1 or snapshot.clock != snapshot.counts.pushes
    final = leave(member)
    return {
        "values": np.unique(final.rows),
        "counts": final.counts,
        "clock": final.clock,
        "totals": totals,
        "torn": torn,
    }


def in_turns(world, store):
    """All read at the start, and then push one after the other, so rank r's staleness is r, up to the bound."""
    member = join(world, store, max_staleness=1)
    for rank in range(world.size):
        if rank == world.rank:
            reply = member.store.push(Push(ONES, seen=0))
        world.barrier()
    return [reply.staleness, reply.applied, reply.rows.max(), leave(member).counts]


def while_rank_0_computes(world, store):
    """How many ranks get through their pushes while rank 0 calls neither MPI nor the store."""
    member, others = join(world, store), world.size - 1
    with tempfile.TemporaryDirectory() as mine:
        folder, deadline = Path(world.gather(mine)[0]), time.monotonic() + 30
        if world.rank:
            for _ in range(5):
                member.store.push(Push(ONES, 0))
            (folder / str(world.rank)).touch()
        while (through := len(list(folder.iterdir()))) < others and not world.rank and time.monotonic() < deadline:
            sum(range(10_000))
        return [through, leave(member).counts.pushes]


def case_busy_host(world):
    return {store: while_rank_0_computes(world, store) for store in ("shared_memory", "server")}


def case_shared_memory(world):
    return {"many": many_pushes(world, "shared_memory"), "turns": in_turns(world, "shared_memory")}


def case_server(world):
    return {"many": many_pushes(world, "server"), "turns": in_turns(world, "server")}


def case_files(world):
    before = set(Path("/proc/self/maps").read_text().splitlines())
    member = join(world, "auto")
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if line not in before]
    leave(member)
    return [line.split(maxsplit=5)[5] for line in mapped if " rw-s " in line]


def case_held_chunk(world):
    """Rank 0 stays in its first chunk until rank 1 has done all the others, and has then given up."""
    visited, failure = [], None

    def update(chunk, push, clock):
        visited.append(int(push.rows[0, 0]))
        if world.rank == 0 and len(visited) == 1:
            world.barrier(name="holding")
            world.barrier(name="given up")
        return chunk

    member, positions = join(world, "shared_memory", update), np.arange(1000, dtype="float32")[None]
    if world.rank == 0:
        member.store.push(Push(positions, 0))
    else:
        world.barrier(name="holding")
        if world.rank == 1:
            member.store._timeout = 0.2
            failure = message_of(member.store.push, Push(positions, 0))
            member.store._timeout = 60
        world.barrier(name="given up")
    leave(member)
    return {"visited": visited, "failure": failure}


def case_late_finisher(world):
    """The last rank works for longer than the others' time-out, which holds only once it is idle."""
    member, usual = join(world, "shared_memory"), world._watch.timeout
    world._watch.timeout = 1.5
    if world.rank == world.size - 1:
        for _ in range(50):
            member.store.push(Push(ONES, 0))
            time.sleep(0.05)
    final = leave(member)
    world._watch.timeout = usual
    return final.rows.min()


def case_disagreement(world):
    return message_of(lambda: join(world, "auto", max_staleness=world.rank))
