"""What each rank does for test_mesh.py. The first cases also run on one rank."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import jax
import numpy as np

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib
from accel_opt.graph.program import Program
from tests.optim.problems import Regression, batches, lasagne_momentum, linear
from tests.ranks import message_of

jax.config.update("jax_default_matmul_precision", "highest")
LENGTH = 10_007


@contextlib.contextmanager
def logged_transfers(lines):
    """JAX logs each transfer, with its shape, to the process's standard error."""
    with tempfile.TemporaryFile("w+") as file:
        usual = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            with jax.transfer_guard("log_explicit"):
                yield
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        file.seek(0)
        lines += [line for line in file if "transfer" in line]


def case_transfers(world):
    """In a PPO update of 8 steps: the compiled calls, and the transfers of a whole vector or of a rank's chunk."""
    found, call = {}, Program.__call__
    for mode in ("device", "host"):
        w, x = lib.shared(np.ones(LENGTH, "float32")), T.fvector()
        strategy = ao.Sync(transport="xla", sharded=True)
        optimizer = ao.PpoOptimizer(0.1, minibatch_size=4, strategy=strategy, shared_variables=mode)
        optimizer.initialize([x], (w**2).sum() * x.mean(), None, [w])
        optimizer.optimize([np.ones(8)])
        calls, lines = [], []
        Program.__call__ = lambda *arguments, calls=calls: calls.append(1) or call(*arguments)
        try:
            with logged_transfers(lines):
                losses, _ = optimizer.optimize([np.ones(8)])
        finally:
            Program.__call__ = call
        large = [line for line in lines if any(f"{n}]" in line or f"({n}" in line for n in sizes(world))]
        found[mode] = {"steps": len(losses), "calls": len(calls), "large": len(large)}
    return found


def sizes(world):
    return LENGTH, -(-LENGTH // world.size)


def eventful_run(world, strategy):
    """A callable rule, a schedule, accumulation across calls, a NaN, and a loss that draws and updates."""
    w, count, x = lib.shared(np.ones(3, "float32")), lib.shared(np.float32(0)), T.fvector()
    count.default_update = count + 1
    loss = (w**2).sum() * x.mean() + 0.01 * count * w.sum() + RandomStream(world.rank).uniform(0, 1e-3)
    optimizer = ao.A2cOptimizer(0.1, update_method=lasagne_momentum, strategy=strategy, statistics=True)
    optimizer.initialize([x], loss, None, [w], lr_mult=ao.schedules.linear(steps=6))
    data = np.random.default_rng(world.rank).uniform(size=(9, 2 + world.rank))
    data[2, 0] = np.nan if world.rank == 0 else 1
    norms = [*optimizer.optimize_many([data[:5]])[1], *optimizer.optimize_many([data[4:]])[1]]
    return [*w.get_value(), count.get_value(), optimizer.steps, optimizer.skipped_steps, *np.nan_to_num(norms, nan=-1)]


def case_like_the_host(world):
    return {name: eventful_run(world, ao.Sync(transport=name, accumulate=2)) for name in ("xla", "host")}


def case_relay(world):
    """Six steps, two on each of: one rank, all ranks sharded on the devices, and all sharded through the host."""
    state, strategies = None, [ao.Single(), *(ao.Sync(transport=name, sharded=True) for name in ("xla", "host"))]
    for leg, strategy in enumerate(strategies):
        problem = Regression(seed=leg)
        optimizer = problem.optimizer(update_method="adam", grad_norm_clip=1, strategy=strategy)
        if state:
            optimizer.load_state_dict(state)
        for batch in batches(6)[2 * leg : 2 * leg + 2]:
            optimizer.optimize([array[world.rank :: world.size] if leg else array for array in batch])
        state = optimizer.state_dict()
    return state


def case_drift(world):
    found = {}
    for transport in ("xla", "host"):
        a, b, x = lib.shared(np.ones(4, "float32"), "a"), lib.shared(np.ones(4, "float32"), "b"), T.fvector()
        strategy = ao.Sync(transport=transport, check_every=2)
        optimizer = ao.A2cOptimizer(0.1, update_method="sgd", strategy=strategy)
        optimizer.initialize([x], a.sum() * x.mean(), None, [a, b])
        found[transport] = []
        for step in range(6):
            if step == 3 and world.rank == 1:
                b.set_value(np.float32([1, 1, np.nextafter(np.float32(1), np.float32(2)), 1]))
            found[transport].append(message_of(optimizer.optimize, [[1]]))
    return found


def case_disagreement(world):
    return message_of(lambda: linear(strategy=ao.Sync(accumulate=1 + world.rank)))


def case_channel(world):
    channel = ao.Channel("float32", (), 0, 0, "loop")
    w = lib.shared(np.float32(1))
    optimizer = ao.A2cOptimizer(1, strategy=ao.Sync(transport="xla"))
    return message_of(optimizer.initialize, [], w * (channel.graph_receive() if world.rank == 0 else 1), None, [w])


def case_process(world):
    """Whether SIGTERM is left uncaught, and the addresses at which a thread of this process listens."""
    status = Path("/proc/self/status").read_text()
    caught = int(status.partition("SigCgt:")[2].split()[0], 16) >> (signal.SIGTERM - 1) & 1
    return {"catches SIGTERM": bool(caught), "listens": sorted(listening() - LISTENED_BEFORE)}


def listening():
    """Each address and port, as /proc writes them."""
    mine = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            mine.add(str(link.readlink()))
    tables = [path for path in map(Path, ["/proc/self/net/tcp", "/proc/self/net/tcp6"]) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine}


ao.world()
LISTENED_BEFORE = listening()  # MPI's own.


def case_sharded_edits(world):
    reports = []
    for mode, transport in [("host", "host"), ("device", "xla")]:
        w, optimizer = linear(size=4, strategy=ao.Sync(transport=transport, sharded=True), shared_variables=mode)
        optimizer.optimize([[1]])
        w.get_value(borrow=True)[1:3] += 5 * world.rank
        message = message_of(optimizer.optimize, [[1]])
        w.set_value(np.full(4, 7, "float32"))
        optimizer.optimize([[1]])
        reports.append([message, optimizer.steps, w.get_value()])
    return reports


def case_two_learners(world):
    first, second = (linear(strategy=ao.Sync(sharded=sharded))[1].learner() for sharded in (False, True))
    ones = np.ones(1 + world.rank, "float32")

    @jax.jit
    def step(a, b):
        return first.step(a, [world.rank * 3 * ones])[0], second.step(b, [10 * ones])[0]

    a, b = step(first.init(), second.init())
    edited = step(a, b._replace(params=b.params + world.rank))[1]
    return [a.params.item(), b.params.item(), message_of(second.commit, edited)]
